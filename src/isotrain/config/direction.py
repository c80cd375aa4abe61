"""Whether more of a metric is better, for the names that leave no doubt. Imports no torch."""

import re

from isotrain.errors import UserError

# Whole names, in lower case and without separators. A part of a name settles nothing:
# negative_log_likelihood, error_reduction and neg_loss all mean the opposite of their part.
_NAMES = {
    "min": (
        r"loss (top\d+)?err(or)? errorrate nll negativeloglikelihood crossentropy ppl perplexity "
        r"bp[bcd] bitsper(byte|char|character|dim) r?mse rmsle mae s?mape msle "
        r"(root)?meansquarederror meanabsoluteerror wer cer ter eer fpr fnr fid kid fvd lpips ece "
        r"brier crps kl kld kldivergence regret latency peakmemory"
    ),
    "max": (
        r"(top\d+|balanced)?acc(uracy)? acc(uracy)?(top)?\d+ top\d+ (macro|micro)?f1(score)? "
        r"f1(macro|micro) auc auroc rocauc auprc m?ap\d* (precision|recall)\d* sensitivity "
        r"specificity r2(score)? explainedvariance (sacre)?bleu\d? rouge(\d|l|lsum)? meteor chrf "
        r"cider bertscore m?iou jaccard dice psnr (ms)?ssim mcc kappa pearsonr? spearmanr? "
        r"ndcg\d* mrr hits\d* em exactmatch pass\d+ reward return (win|success)rate loglikelihood "
        r"(samples|tokens)persecond mfu"
    ),
}


def known_mode(metric: str) -> str | None:
    """ "min" or "max", by the last part of val/SET/NAME. The entries of a vector go by its name."""
    name = re.sub(r"(/\d+)+$", "", metric).rpartition("/")[2]
    name = re.sub(r"[_@ -]", "", name).lower()
    for mode, names in _NAMES.items():
        if any(re.fullmatch(pattern, name) for pattern in names.split()):
            return mode
    return None


def mode_of(metric: str, key: str) -> str:
    """Like `known_mode`, but asks for `key` where the name does not settle it."""
    if (mode := known_mode(metric)) is None:
        raise UserError(
            f"Is less or more of {metric} better? Add {key}=min or {key}=max, or check its name."
        )
    return mode
