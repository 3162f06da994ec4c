# About the smallest network that the detection trainer accepts: for tests, and jobs whose device is simulated.
nc: 80
backbone:
  - [-1, 1, Conv, [8, 3, 4]]
  - [-1, 1, Conv, [8, 3, 4]]
  - [-1, 1, Conv, [8, 3, 2]]
head:
  - [[1, 2], 1, Detect, [nc]]
