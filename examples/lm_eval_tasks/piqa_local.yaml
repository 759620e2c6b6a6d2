# Reads piqa.jsonl.gz in the current folder. A row has `query`, `choices` and `gold`, their index.
task: piqa_local
dataset_path: json
dataset_kwargs:
  data_files: {test: piqa.jsonl.gz}
test_split: test
output_type: multiple_choice
doc_to_text: "{{query.rstrip()}}\nAnswer:"
doc_to_choice: choices
doc_to_target: gold
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
