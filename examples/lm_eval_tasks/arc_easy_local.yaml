# Reads arc_easy.jsonl.gz in the current folder, with the fields of piqa_local.
include: piqa_local.yaml
task: arc_easy_local
dataset_kwargs:
  data_files: {test: arc_easy.jsonl.gz}
