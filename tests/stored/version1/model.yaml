# Every layer type and every key of format version 1. Never change the files in this folder:
# they stand for what users have saved.
version: 1
input:
  shape: [360]
  view: [3, 12, 10]
  dtype: float32
  layout: NCHW
  pixels: {low: 0, high: 1, mean: [0.5, 0.4, 0.3], std: 0.25}
classes: [no, 007, "a, b", café, "null"]
layers:
  - {type: conv, channels: 8, size: 3, padding: 1, weights: float}
  - {type: scale}
  - {type: prelu, name: stem}
  - {type: step}
  - {type: conv, channels: 8, size: [3, 1], padding: [2, 0], dilation: [2, 1], groups: 2, pad_value: 1}
  - {type: scale}
  - {type: add, inputs: [L6, stem]}
  - {type: relu}
  - {type: avgpool, size: 3, stride: 1, padding: 1, count_padding: true}
  - {type: concat, inputs: [L9, stem]}
  - {type: quantize, levels: 4, low: -2}
  - {type: conv, channels: 33, size: 2, stride: [1, 2], padding: [0, 1, 1, 0], weights: integer, range: [-2, 1]}
  - {type: maxpool, size: 2}
  - {type: step, name: bits}
  - {type: globalavgpool, name: means}
  - {type: flatten, inputs: bits}
  - {type: gemm, channels: 7}
  - {type: concat, inputs: [L17, means]}
  - {type: gemm, channels: 5, weights: float}
  - {type: softmax, log: true}
