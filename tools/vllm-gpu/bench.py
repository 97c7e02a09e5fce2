"""Measures KV connectors inside a whole vLLM engine: run python3 -m bench none offload shardwell

  none       no connector
  offload    vLLM's OffloadingConnector, to CPU memory
  shardwell  vLLM's MooncakeStoreConnector under `shardwell run`, with a master and a node on this host
  embedded   the same, but the engine lends the memory
  native     ShardwellConnector, with a master and a node on this host, which SHARDWELL_MASTERS names

After a colon an arm takes JSON with engine arguments. In it "extra" is the connector's extra config,
"transfer" holds other fields of KVTransferConfig, such as kv_connector_module_path, and "env" variables. Arms
take turns on the GPU. With --start-together they first all compile at once, which is much quicker, but needs
memory for all of them.
"""

import argparse
import asyncio
import contextlib
import faulthandler
import gc
import itertools
import json
import os
import random
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "vocab_size": 128256,
}
# 1,024 whole blocks, and the one token that vLLM always computes.
LONG = 16385
# The long prompts of a phase are more than the GPU holds, so going through them in order never hits there.
PROMPTS, GPU_TOKENS, HOST_TOKENS = 6, 80 << 10, 320 << 10
RUNNING, SHORT, DECODED = 32, 128, 900
# All-miss traffic: rounds, prompts in each, their length, the tokens that they decode, and how many at once.
ROUNDS, MISSES, MISS_LENGTH, MISS_DECODED, CLIENTS = 3, 32, 4097, 16, 8
CONNECTORS = {
    "none": None,
    "offload": "OffloadingConnector",
    "shardwell": "MooncakeStoreConnector",
    "embedded": "MooncakeStoreConnector",
    "native": "ShardwellConnector",
}
NUMBERS = itertools.count()


class Weights:
    """Mixed into the worker. vLLM's dummy weights are so small that the output ignores the prompt."""

    def randomize(self):
        import torch

        for name, weight in self.get_model().named_parameters():
            if weight.dim() == 1:
                weight.data.fill_(1)
            else:
                seed = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
                weight.data.normal_(0, 0.02, generator=seed)
        torch.cuda.synchronize()


def prompt(seed, length=LONG):
    return random.Random(seed).choices(range(1000, 100000), k=length)


def report(what, **figures):
    print("RESULT", what, json.dumps(figures), flush=True)


def hits():
    """Prompt tokens found so far on the GPU, and through the connector."""
    from prometheus_client import REGISTRY

    samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
    names = {
        "gpu_hits": "vllm:prefix_cache_hits_total",
        "store_hits": "vllm:external_prefix_cache_hits_total",
    }
    return {key: int(sum(s.value for s in samples if s.name == name)) for key, name in names.items()}


def report_connector(phase):
    """ShardwellConnector's own counters so far."""
    from prometheus_client import REGISTRY

    samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
    names = {
        s.name: s.value for s in samples if s.name.startswith("vllm:shardwell_") and s.name.endswith("_total")
    }
    if names:
        report(f"connector after {phase}", **{name[15:-6]: round(value, 3) for name, value in names.items()})


def hits_since(before):
    return {key: value - before[key] for key, value in hits().items()}


async def ask(engine, tokens, count, logprobs=None):
    """Returns the milliseconds after which each token came, and the tokens with their log-probabilities."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    settings = SamplingParams(
        temperature=0,
        max_tokens=count,
        ignore_eos=True,
        detokenize=False,
        logprobs=logprobs,
        output_kind=RequestOutputKind.DELTA,
    )
    times, answer, start = [], [], time.perf_counter()
    async for step in engine.generate({"prompt_token_ids": tokens}, settings, str(next(NUMBERS))):
        out = step.outputs[0]
        times += [(time.perf_counter() - start) * 1e3] * len(out.token_ids)
        answer += [(t, out.logprobs[n][t].logprob if logprobs else 0) for n, t in enumerate(out.token_ids)]
    return times, answer


async def forget(engine):
    """Empties the GPU's prefix cache, which vLLM refuses while a save holds blocks."""
    while True:
        await ask(engine, prompt("tick", 4), 2)  # connectors report finished saves only during a step
        if await engine.reset_prefix_cache():
            return
        await asyncio.sleep(0.05)


async def warm_up(engine, connector):
    """Goes on until a prompt has been restored, since a connector may set its memory up in the background."""
    for number in range(20):
        for _ in range(2):
            await ask(engine, prompt(f"warm{number}", 1025), 8, logprobs=1)
            await forget(engine)
        if not connector or hits()["store_hits"]:
            return
        await asyncio.sleep(1)
    sys.exit("the connector restores nothing")


async def first_token(engine, connector):
    answers = {case: [] for case in ("computed", "gpu_hit", "restored")[: 3 if connector else 2]}
    times, found = {case: [] for case in answers}, {case: [] for case in answers}
    for number in range(PROMPTS):
        for case in answers:
            if case != "gpu_hit":
                await forget(engine)
            before = hits()
            took, answer = await ask(engine, prompt(number), 32, logprobs=1)
            times[case].append(round(took[0], 1))
            answers[case].append(answer)
            found[case].append(tuple(hits_since(before).values()))
    # The control: another first block must change the answer.
    _, other = await ask(engine, prompt("other", 16) + prompt(0)[16:], 32, logprobs=1)
    ids = {case: [[token for token, _ in answer] for answer in answers[case]] for case in answers}
    for case in answers:
        report(
            f"first_token {case}",
            median_ms=round(statistics.median(times[case][1:]), 1),
            ms=times[case],
            gpu_and_store_hits=sorted(set(found[case])),
            same_tokens_as_computed=sum(a == b for a, b in zip(ids[case], ids["computed"], strict=True)),
            same_logprobs_as_gpu_hit=sum(
                a == b for a, b in zip(answers[case], answers["gpu_hit"], strict=True)
            ),
            crc=zlib.crc32(repr(ids[case]).encode()),
        )
    report(
        "control",
        same_tokens=[token for token, _ in other] == ids["computed"][0],
        same_logprobs=other == answers["computed"][0],
        different_answers=len({tuple(answer) for answer in ids["computed"]}),
        different_tokens=len({token for answer in ids["computed"] for token in answer}),
    )


async def decode(engine, phase, others, every, warm=None):
    """The gaps between running requests' tokens, while one of `others` arrives `every` so many seconds."""
    await forget(engine)
    if warm:
        await ask(engine, warm, 1)
    shorts = [prompt(f"{phase}{next(NUMBERS)}", SHORT) for _ in range(RUNNING)]
    before = hits()
    running = asyncio.gather(*(ask(engine, short, DECODED) for short in shorts))
    await asyncio.sleep(0.5)
    arrived = []
    for other in others:
        if not running.done():
            arrived.append(asyncio.create_task(ask(engine, other, 1)))
            await asyncio.wait([running], timeout=every)
    gaps = sorted(b - a for times, _ in await running for a, b in itertools.pairwise(times[20:]))
    report(
        f"decode {phase}",
        mean_ms=round(statistics.mean(gaps), 2),
        **{f"p{n}_ms": round(gaps[int((len(gaps) - 1) * n / 100)], 2) for n in (50, 99, 100)},
        others_first_token_ms=[round(times[0]) for times, _ in await asyncio.gather(*arrived)],
        **hits_since(before),
    )


async def throughput(engine, connector):
    """Prompt tokens per second when every prompt is new, and how much of the last round was really saved."""

    async def client(waiting):
        for tokens in waiting:
            await ask(engine, tokens, MISS_DECODED)

    rates, before = [], hits()
    for _ in range(ROUNDS):
        await forget(engine)
        prompts = [prompt(f"miss{next(NUMBERS)}", MISS_LENGTH) for _ in range(MISSES)]
        waiting, start = iter(prompts), time.perf_counter()
        await asyncio.gather(*(client(waiting) for _ in range(CLIENTS)))
        rates.append(round(MISSES * MISS_LENGTH / (time.perf_counter() - start)))
    figures = {"median_tokens_per_s": statistics.median(rates), "tokens_per_s": rates, **hits_since(before)}
    if connector:
        await forget(engine)
        before = hits()
        await asyncio.gather(*(ask(engine, tokens, 1) for tokens in prompts))
        figures["saved"] = round(hits_since(before)["store_hits"] / (MISSES * (MISS_LENGTH - 1)), 3)
    report("all_miss", **figures)


async def measure(options, settings):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    start = time.monotonic()
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**settings))
    try:
        await engine.collective_rpc("randomize")
        connector = "kv_transfer_config" in settings
        await warm_up(engine, connector)
        gc.disable()  # a full collection in this process would look like a stall of the engine
        report("start", seconds=round(time.monotonic() - start))
        await asyncio.to_thread(sys.stdin.readline)
        await first_token(engine, connector)
        report_connector("first_token")
        stored = [prompt(number) for number in range(PROMPTS)]
        if "quiet" in options.phases:
            await decode(engine, "quiet", [], 0)
        if "loads" in options.phases and connector:
            await decode(engine, "loads", stored * 3, 0.5)
        elif "loads" in options.phases:  # the best that a connector could do
            await decode(engine, "gpu_hits", stored[:1] * 3 * PROMPTS, 0.5, warm=stored[0])
        if "saves" in options.phases:
            await decode(engine, "saves", [prompt(f"new{number}") for number in range(PROMPTS)], 1.5)
        if "misses" in options.phases:
            await throughput(engine, connector)
        report_connector("all")
    finally:
        engine.shutdown()


def engine_process(options):
    faulthandler.register(signal.SIGUSR1)
    # The engine's process is forked, so this shortens its turn.
    from vllm.config import KVTransferConfig

    settings = json.loads(options.engine)
    if "kv_transfer_config" in settings:
        settings["kv_transfer_config"] = KVTransferConfig(**settings["kv_transfer_config"])
    sys.stdin.readline()
    asyncio.run(measure(options, settings))


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Arm:
    def __init__(self, number, text, options, work):
        kind, _, more = text.partition(":")
        if kind not in CONNECTORS:
            sys.exit(f"no such arm: {kind}")
        more = json.loads(more or "{}")
        self.name, self.processes, self.servers = f"{number}-{kind}", [], []
        self.log = (options.logs / f"{self.name}.log").open("w")
        self.env = os.environ | {"SHARDWELL_TOKEN": secrets.token_hex(16)} | more.pop("env", {})
        token_bytes, extra, transfer = options.layers * 4096, more.pop("extra", {}), more.pop("transfer", {})
        pool, master, command = HOST_TOKENS * token_bytes, free_address(), []
        settings = {
            "model": str(work),
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "worker_extension_cls": "bench.Weights",
            "max_model_len": 17 << 10,
            "max_num_seqs": 64,
            "max_num_batched_tokens": 8192,
            "gpu_memory_utilization": 0.1,  # only checked; the next one sets the size
            "kv_cache_memory_bytes": GPU_TOKENS * token_bytes,
        }
        if kind in ("shardwell", "embedded", "native"):
            self.servers.append(["shardwell", "master", "--listen", master])
        if kind in ("shardwell", "native"):
            self.servers.append(["shardwell", "node", "--masters", master, "--memory", f"{pool >> 20}MiB"])
        if kind == "offload":
            extra = {"cpu_bytes_to_use": pool} | extra
        elif kind == "native":
            self.env["SHARDWELL_MASTERS"] = master
        elif kind != "none":
            mode, lent = ("embedded", pool) if kind == "embedded" else ("standalone-store", 0)
            store = {"master_server_address": master, "mode": mode, "global_segment_size": lent}
            (work / f"{self.name}.json").write_text(json.dumps(store))
            self.env["MOONCAKE_CONFIG_PATH"] = str(work / f"{self.name}.json")
            command, extra = (
                ["shardwell", "run", "--gpu-wait", "stream", "--"],
                {"lookup_rpc_port": number} | extra,
            )
        if CONNECTORS[kind]:
            usual = {
                "kv_connector": CONNECTORS[kind],
                "kv_role": "kv_both",
                "kv_connector_extra_config": extra,
            }
            settings["kv_transfer_config"] = usual | transfer
        command += [sys.executable, "-m", "bench", "--phases", options.phases]
        self.engine = self.spawn([*command, "--engine", json.dumps(settings | more)])

    def spawn(self, command):
        self.processes.append(
            subprocess.Popen(
                command,
                env=self.env,
                stdin=subprocess.PIPE,
                stdout=self.log,
                stderr=self.log,
                process_group=0,
            )
        )
        return self.processes[-1]

    def start(self):
        self.started = time.monotonic()
        for server in self.servers:
            self.spawn(server)
        self.engine.stdin.write(b"\n")
        self.engine.stdin.flush()

    def wait_until_warm(self, deadline):
        while self.engine.poll() is None and time.monotonic() < deadline:
            if b"RESULT start" in Path(self.log.name).read_bytes():
                return
            time.sleep(0.2)
        self.stop()  # an arm that is still starting would share the GPU with the one that is measured

    def measure(self):
        with contextlib.suppress(BrokenPipeError):
            self.engine.stdin.close()

    def finish(self, deadline):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.engine.wait(max(0, deadline - time.monotonic()))
        status = self.engine.returncode
        if status is None:  # out of time: put every thread's stack into the log
            os.killpg(self.engine.pid, signal.SIGUSR1)
            time.sleep(1)
        self.stop()
        lines = Path(self.log.name).read_text(errors="replace").splitlines()
        ending = "out of time" if status is None else f"exit {status}"
        print(f"== {self.name}: {ending} after {time.monotonic() - self.started:.0f} s")
        print(*(line.partition("RESULT ")[2] for line in lines if "RESULT " in line), sep="\n")
        if status != 0:
            print(*[line[-200:] for line in lines if "Error" in line][:4] or lines[-4:], sep="\n")
        return status == 0

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("arms", nargs="*")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument(
        "--phases", default="quiet,loads,saves,misses", help="what follows the first-token phase"
    )
    parser.add_argument("--limit", type=int, default=300, help="seconds for each arm")
    parser.add_argument(
        "--together", action="store_true", help="all arms at once, to see only whether they work"
    )
    parser.add_argument("--start-together", action="store_true", help="start all arms before any is measured")
    parser.add_argument("--logs", type=Path, default=Path())
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine:
        return engine_process(options)
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as stack:
        Path(work, "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": options.layers}))
        arms, passed = [], []
        for number, text in enumerate(options.arms):
            arms.append(Arm(number, text, options, Path(work)))
            stack.callback(arms[-1].stop)
        if options.start_together:
            deadline = time.monotonic() + options.limit
            for arm in arms:
                arm.start()
            for arm in arms:
                arm.wait_until_warm(deadline)
        for turn in [arms] if options.together else [[arm] for arm in arms]:
            deadline = time.monotonic() + options.limit
            for arm in turn:
                if not options.start_together:
                    arm.start()
                arm.measure()
            passed += [arm.finish(deadline) for arm in turn]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
