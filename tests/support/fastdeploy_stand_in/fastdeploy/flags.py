"""Every flag of the stand-in's original. Any other ends the start with code 2."""

import argparse
import json

_WITH_A_VALUE = """
    workers max-waiting-time max-concurrency timeout api-key
    model served-model-name revision model-config-name tokenizer tokenizer-base-url task runner
    convert override-pooler-config use-warmup limit-mm-per-prompt mm-processor-kwargs
    max-encoder-cache max-processor-cache reasoning-parser chat-template tool-call-parser
    tool-parser-plugin load-strategy rsync-config graph-optimization-config plas-attention-config
    guided-decoding-backend guided-decoding-disable-any-whitespace max-logprobs logprobs-mode seed
    early-stop-config model-impl num-gpu-blocks-override max-num-batched-tokens
    gpu-memory-utilization data-parallel-size local-data-parallel-id eplb-config
    routing-replay-config chunked-moe-size load-choices kv-cache-ratio swap-space
    prealloc-dec-block-slot-num-threshold static-decode-blocks kvcache-storage-backend write-policy
    ips max-num-partial-prefills max-long-partial-prefills long-prefill-token-threshold
    splitwise-role cache-transfer-protocol rdma-comm-ports router config
    scheduler-name scheduler-max-size scheduler-ttl scheduler-host scheduler-port scheduler-db
    scheduler-password scheduler-topic scheduler-min-load-score scheduler-load-shards-num
    scheduler-sync-period scheduler-expire-period scheduler-release-load-expire-period
    scheduler-reader-parallel scheduler-writer-parallel scheduler-reader-batch-size
    scheduler-writer-batch-size
"""
_WITH_A_NUMBER = """
    port metrics-port controller-port timeout-graceful-shutdown max-model-len block-size
    max-num-seqs engine-worker-queue-port cache-queue-port pd-comm-port
"""
_ALONE = """
    enable-mm-output enable-mm dynamic-load-weight enable-logprob enable-keep-sampling-mask
    enable-early-stop lm_head-fp32 enable-entropy disable-custom-all-reduce
    enable-flashinfer-allreduce-fusion use-internode-ll-two-stage disable-sequence-parallel-moe
    enable-expert-parallel enable-eplb enable-chunked-moe enable-chunked-prefill
    disable-chunked-mm-input enable-overlap-schedule
"""
_ON_OR_OFF = "shutdown-comm-group-if-worker-idle enable-prefix-caching enable-output-caching"


def parse(arguments=None):
    parser = argparse.ArgumentParser(prog="stand-in")
    for names, options in (
        (_WITH_A_VALUE, {}),
        (_WITH_A_NUMBER, {"type": int}),
        (_ALONE, {"action": "store_true"}),
        (_ON_OR_OFF, {"action": argparse.BooleanOptionalAction}),
        ("speculative-config quantization", {"type": json.loads}),
        ("logits-processors", {"nargs": "+"}),
    ):
        for name in names.split():
            parser.add_argument(f"--{name}", **options)
    parser.add_argument("--host", default="0.0.0.0")
    parser.set_defaults(enable_prefix_caching=True)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    args = parser.parse_args(arguments)
    if args.splitwise_role not in ("prefill", "decode") or not args.router:
        parser.error("a prefill or decode role needs --router")
    # The original would go on, with random ports or with a transport that cannot leave the pod.
    args.rdma_ports = (args.rdma_comm_ports or "").split(",")
    if len(args.rdma_ports) != args.tensor_parallel_size or args.cache_transfer_protocol != "rdma":
        parser.error("rdma needs one port for each rank")
    return args
