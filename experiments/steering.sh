# The comparisons behind docs/results.md#steering. Run it from the checkout, with the environment active.
# Usage: sh experiments/steering.sh TARGET...    law, math-code, broad, unmatched or pythia.
set -euf
files=runs/steering text='../shared/data/pretrain/*.train.jsonl'
config="configs/compare/steering.yaml --ranks 1"

[ -d runs/bpe-1024 ] || python experiments/tokenizer.py ../shared/data/pretrain runs/bpe-1024
[ -d $files ] || python experiments/steering_data.py ../shared/data $files
[ -d $files/base/model ] || d3ds train $config --set output=$files/base --set train.seed=1000 \
    --set mix.weights=$files/broad.oracle.json --set train.steps=600 --set train.lr=5e-3 \
    --set train.lr_schedule=constant --set train.decay_steps=null --set train.min_lr_ratio=0.1

for name in "$@"; do
    target=$name model="$config --from $files/base/model" rivals=
    [ $name != pythia ] || target=law
    aim="--set data.target=$files/$target.target.jsonl --set data.valid=$files/$target.valid.jsonl"
    [ $name = unmatched ] || rivals=,shuffle:mix.weights=$files/$target.oracle.json
    case $name in
    law | math-code | unmatched)
        # DSIR keeps as many samples as the run trains on.
        [ -f $files/$name.npz ] ||
            d3ds select $config $aim --method dsir --top 3840 --output $files/$name.npz
        rivals=$rivals,shuffle:order.subset=$files/$name.npz
        ;;
    esac
    case $name in
    law | math-code)
        proxy="$config --set output=$files/proxies --set train.seed=1000"
        [ -f $files/doremi.json ] || d3ds mix doremi $proxy --output $files/doremi.json
        [ -f $files/$name.regmix.json ] || d3ds mix regmix $proxy --runs 16 \
            --set model.checkpoint=$files/base --set data.valid=$files/$name.target.jsonl \
            --set train.steps=45 --set train.decay_steps=15 --output $files/$name.regmix.json
        rivals=$rivals,shuffle:mix.weights=$files/doremi.json
        rivals=$rivals,shuffle:mix.weights=$files/$name.regmix.json
        # Steering for as long as DSIR takes to score and then train.
        d3ds compare $model $aim --set output=runs/compare-steering-$name-longer --seeds 3 \
            --set train.steps=440 --set train.decay_steps=147 \
            --longer none --policies shuffle,shuffle:mix.steer=true
        ;;
    broad)
        rivals=$rivals,balance:mix.steer=true
        rivals=$rivals,shuffle:mix.steer=true:mix.weights=$files/broad.oracle.json
        ;;
    pythia)
        model="configs/compare/pythia.yaml --ranks 1 --set data.train=[$text,$files/junk.jsonl]"
        ;;
    esac
    d3ds compare $model $aim --set output=runs/compare-steering-$name --seeds 3 \
        --longer none --policies shuffle,shuffle:mix.steer=true$rivals
done
