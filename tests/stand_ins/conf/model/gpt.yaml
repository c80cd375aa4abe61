_target_: tests.stand_ins.language.LanguageModel
layers: 3
heads: 4
width: 96
dropout: 0.0
tie_embeddings: false
