nc: 3
backbone: [[-1, 1, Conv, [2, 3, 2]]]
head: [[-1, 1, Classify, [nc]]]
