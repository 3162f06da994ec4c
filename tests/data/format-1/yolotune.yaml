# Written by yolotune 0.1.0 (config format 1).
# Run it with `yolo train cfg=THIS_FILE`.
# Simulated 2026-12-25 on 16 × CPU:
# 94.6 images/s, limited by the loader; 1.12× as you pinned it.
# Projected: 3.6 min an epoch, 6.1 h in all.
# It passed the soak.
# measured: {"cpu": null, "cpus": 16, "gpus": [], "ultralytics": "8.4.190", "torch": "2.9.1", "model": "yolo11n.pt", "imgsz": 160, "data": "/data/data.yaml", "folders": ["/data"], "train_images": 20000, "images_per_second": 94.65, "wait_share": 0.367, "ram_bytes": 1525526400, "shm_bytes": 0, "job_seconds": 21789}
model: yolo11n.pt
task: detect
data: /data/data.yaml
imgsz: 160
epochs: 100
device: cpu
workers: 0
batch: 32
cache: false
amp: false
