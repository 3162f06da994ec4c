# Written by yolotune 0.1.0 (plan format 1).
# Run it with `yolotune train THIS_FILE`.
# Simulated 2026-12-25 on 16 × CPU:
# 218.2 images/s, limited by the device; 2.55× as you pinned it.
# Projected: 95.4 s an epoch, 2.7 h in all.
# It passed the soak.
schema: 1
train:
  model: yolo11n.pt
  task: detect
  data: /data/data.yaml
  imgsz: 160
  epochs: 100
settings:
  workers: 3
  batch: 32
  cache: none
  amp: 'off'
  ranks: 2
  device: cpu
  threads: 4
  channels_last: true
  allocator: glibc
  pin: false
  staged: false
  prefetch: null
  val_workers: null
  val_batch: null
  compile: false
  cudnn_benchmark: false
  tf32: false
  deterministic: true
measured:
  cpu: null
  cpus: 16
  gpus: []
  ultralytics: 8.4.190
  torch: 2.9.1
  model: yolo11n.pt
  imgsz: 160
  data: /data/data.yaml
  folders:
  - /data
  train_images: 20000
  images_per_second: 218.18
  wait_share: 0.0
  ram_bytes: 3906118758
  shm_bytes: 136357478
  job_seconds: 9543
