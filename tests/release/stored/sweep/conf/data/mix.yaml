# Several data sets, drawn by weight. Add each: +data@data.sources.NAME=text +data.sources.NAME.weight=1
_target_: isotrain.data.mix.mix
_recursive_: false  # `mix` builds the sources itself
_convert_: all
sources: {}  # by name: a whole data node, with a `weight`
tokenizer: null  # for all sources; null: their own, which must agree
