# With spellings.hami, these take the place of `resources` in configuration.yaml, because nvidia.com/gpu then counts shares.
resources:
  excludeResourcePrefixes: [vramshare.io/share, nvidia.com/gpucores, nvidia.com/priority]
  transformations:
    - {input: aliyun.com/gpu-mem, strategy: Replace, outputs: {vramshare.io/gpu-mem: 1Gi}}
    - {input: nvidia.com/gpumem, strategy: Replace, multiplyBy: nvidia.com/gpu, outputs: {vramshare.io/gpu-mem: 1Mi}}
    # A hundredth of one of your cards.
    - {input: nvidia.com/gpumem-percentage, strategy: Replace, multiplyBy: nvidia.com/gpu, outputs: {vramshare.io/gpu-mem: 164Mi}}
    # A Job that asks for whole cards then counts nothing, so queue its pods in its place.
    - {input: nvidia.com/gpu, strategy: Replace}
