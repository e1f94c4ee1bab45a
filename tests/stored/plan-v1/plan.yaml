# A labkit plan. To export it, run this in the folder of this file and its data:
# python -m msmodelslim.cli quant --model_type Qwen3-30B --model_path MODEL --save_path OUT --config_path plan.yaml
# Every path must have only English letters, digits and _ . / -
# Without an NPU, add --device cpu.
# On a CPU, for a 16-bit model, put labkit's scripts/run_msmodelslim.py in place of -m msmodelslim.cli.
apiversion: modelslim_v1
metadata:
  label:
    format: labkit-plan
    format_version: 1
    chip: A2
    model_type: qwen3_moe
spec:
  dataset: plan.calibration.json
  process:
  - type: iter_smooth
    alpha: 0.5
    enable_subgraph_type:
    - norm-linear
    - ov
    - up-down
    include:
    - '*'
  - type: group
    configs:
    - type: linear_quant
      qconfig:
        act:
          scope: per_tensor
          dtype: int8
          symmetric: false
          method: minmax
        weight:
          scope: per_channel
          dtype: int8
          symmetric: true
          method: minmax
      include:
      - '*.self_attn.*'
      exclude:
      - '*.0.self_attn.o_proj'
      - lm_head
      - '*.gate'
      - '*.router'
      - '*.shared_expert_gate'
    - type: dynamic_cache
      qconfig:
        scope: per_channel
        dtype: int8
        symmetric: true
        method: minmax
      include:
      - '*'
  - type: linear_quant
    qconfig:
      act:
        scope: per_token
        dtype: int8
        symmetric: true
        method: minmax
      weight:
        scope: per_channel
        dtype: int4
        symmetric: true
        method: ssz
    include:
    - model.layers.1.mlp.experts.*
    exclude:
    - lm_head
    - '*.gate'
    - '*.router'
    - '*.shared_expert_gate'
  - type: linear_quant
    qconfig:
      act:
        scope: per_token
        dtype: int8
        symmetric: true
        method: minmax
      weight:
        scope: per_channel
        dtype: int8
        symmetric: true
        method: minmax
    include:
    - '*.mlp.*'
    exclude:
    - lm_head
    - '*.gate'
    - '*.router'
    - '*.shared_expert_gate'
  save:
  - type: ascendv1_saver
    part_file_size: 4
