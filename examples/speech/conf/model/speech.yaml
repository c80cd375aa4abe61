_target_: speech.Recogniser
width: 96
