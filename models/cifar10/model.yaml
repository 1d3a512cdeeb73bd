version: 2
temperature: 73.65
input: {shape: [32, 32, 3], dtype: uint8, layout: NHWC}
classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
layers:
  - {type: conv, channels: 128, size: 3, padding: 1}  # 32x32x128 integer
  - {type: step}                                      # 32x32x128 bits
  - {type: conv, channels: 128, size: 3, padding: 1}  # 32x32x128 integer
  - {type: maxpool, size: 2}                          # 16x16x128 integer
  - {type: step}                                      # 16x16x128 bits
  - {type: conv, channels: 256, size: 3, padding: 1}  # 16x16x256 integer
  - {type: step}                                      # 16x16x256 bits
  - {type: conv, channels: 256, size: 3, padding: 1}  # 16x16x256 integer
  - {type: maxpool, size: 2}                          # 8x8x256 integer
  - {type: step}                                      # 8x8x256 bits
  - {type: conv, channels: 512, size: 3, padding: 1}  # 8x8x512 integer
  - {type: step}                                      # 8x8x512 bits
  - {type: conv, channels: 512, size: 3, padding: 1}  # 8x8x512 integer
  - {type: maxpool, size: 2}                          # 4x4x512 integer
  - {type: step}                                      # 4x4x512 bits
  - {type: flatten}                                   # 1x1x8192 bits
  - {type: gemm, channels: 1024}                      # 1x1x1024 integer
  - {type: step}                                      # 1x1x1024 bits
  - {type: gemm, channels: 10}                        # 1x1x10 integer
