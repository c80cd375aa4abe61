_target_: seq2seq.Seq2Seq
name: google-t5/t5-small  # on the Hugging Face hub, or a folder
longest: 12  # tokens to generate
