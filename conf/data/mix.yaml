# Several data sets, drawn by weight. Add each: +data@data.sources.NAME=text +data.sources.NAME.weight=1
_target_: isotrain.data.mix.mix
_recursive_: false
_convert_: all
sources: {}
tokenizer: null  # for all sources; null: their own, which must agree
