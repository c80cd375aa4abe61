"""Whether more of a metric is better, going by its name. Imports no torch."""

import logging
import re

log = logging.getLogger(__name__)

# Tried in this order, so that top1_error and dice_loss are minimised.
_LESS = (
    "loss(es)? err(or)?s? nll ppl perplexity bp[bcd] bits r?mse rmsle mae s?mape msle wer cer ter "
    "eer fpr fnr fid kid fvd lpips ece brier crps kl kld divergence distance regret cost "
    "cross ?entropy ce xent latency memory l1 l2"
)
_MORE = (
    r"acc(uracy)? top ?\d+ f ?\d+ fbeta auc auroc auprc roc m?ap\d* precision recall sensitivity "
    r"specificity r2 r ?squared explained sacrebleu bleu\d? rouge\w* meteor chrf cider bertscore "
    r"comet m?iou jaccard dice psnr (ms ?)?ssim snr sdr mcc matthews kappa pearsonr? spearmanr? "
    r"corr(elation)? concordance ndcg\d* mrr hits?\d* em match pass\d* rewards? returns? wins? "
    r"success solved correct score likelihood elbo per ?second throughput mfu"
)


def known_mode(metric: str) -> str | None:
    """ "min" or "max". The last part of val/NAME/METRIC counts first."""
    for part in reversed(metric.split("/")):
        words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", part)).lower()
        for mode, names in (("min", _LESS), ("max", _MORE)):
            if re.search(rf"\b({re.sub(r' (?![?])', '|', names)})\b", words):
                return mode
    return None


def mode_of(metric: str, key: str) -> str:
    """Like `known_mode`, but warns and takes "min" where the name does not settle it."""
    if (mode := known_mode(metric)) is None:
        log.warning(f"The name {metric} does not say if less is better. It is taken so: set {key}.")
    return mode or "min"
