# A small pretrained BERT on HWU64's intents, with the made-up devices and windows of benchmarks/intent_stream.py.
#   cfl fit --config configs/intents.yaml --config configs/studies/hwu64.yaml --data.source intents.parquet
data:
  label_column: intent
  window_column: window
  split_column: split
  windows: 5
  validation_fraction: 0.1
model:
  name: google/bert_uncased_L-2_H-128_A-2
  freeze: [word_embeddings]
warmup:
  epochs: 3
federated:
  rounds_per_window: 15
  cohort_size: 10
  client_batch_size: 4
  client_lr: 0.3
