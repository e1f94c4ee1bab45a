# A labkit plan, in msModelSlim's format. To export it:
# labkit export MODEL --plan THIS_FILE --out FOLDER
# msModelSlim's own command takes it with --model_type Qwen3-VL-32B-Instruct in this folder.
apiversion: multimodal_vlm_modelslim_v1
metadata:
  label:
    format: labkit-plan
    format_version: 2
    chip: A2
    model_type: qwen3_vl
    calibration: plan.calibration.json
spec:
  dataset: calibImages
  process:
  - type: quarot
    block_size: 32
  - type: iter_smooth
    alpha: 0.5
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
    - model.language_model.layers.*
    exclude:
    - lm_head
    - '*.gate'
    - '*.router'
    - '*.shared_expert_gate'
  save:
  - type: ascendv1_saver
    part_file_size: 4
# labkit-seal:0d4ac46632a6983845a269383869a05c-feace5cb636364fc7891be9ad368bf08
