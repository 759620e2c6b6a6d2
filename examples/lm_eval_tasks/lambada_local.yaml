# Reads lambada_openai.jsonl.gz in the current folder. A row has `context` and `continuation`.
task: lambada_local
dataset_path: json
dataset_kwargs:
  data_files: {test: lambada_openai.jsonl.gz}
test_split: test
output_type: loglikelihood
doc_to_text: "{{context}}"
doc_to_target: "{{' ' + continuation}}"
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
