# A few model-written questions, for trying lm-evaluation-harness against a server. Run it from the checkout's root.
task: everyday_facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/everyday_facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
