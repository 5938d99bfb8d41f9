"""OpenVINO GenAI's continuous batching, in float32. It runs in an environment of its own."""

import importlib
import importlib.util
import tempfile

import numpy as np

from benchmarks.contenders.base import Contender, Setup
from benchmarks.workloads import Completion, Job, Tokens


class OpenVino(Contender):
    def __init__(self, setup: Setup) -> None:
        if importlib.util.find_spec("openvino_telemetry"):
            raise RuntimeError("Uninstall openvino-telemetry, which would report this run.")
        self._genai = genai = importlib.import_module("openvino_genai")
        self._tensor = importlib.import_module("openvino").Tensor
        exporter = importlib.import_module("optimum.exporters.openvino")
        self._folder = tempfile.TemporaryDirectory()
        exporter.main_export(
            setup.model,
            self._folder.name,
            task="text-generation-with-past",
            ov_config=importlib.import_module("optimum.intel").OVConfig(dtype="fp32"),
            convert_tokenizer=True,
        )
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.enable_prefix_caching = 2, True
        scheduler.max_num_batched_tokens = 512
        # By default it would round the cache to 8 bits, and on some processors compute in 16.
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "INFERENCE_NUM_THREADS": setup.threads,
            "ENABLE_HYPER_THREADING": True,
        }
        self._pipeline = genai.ContinuousBatchingPipeline(
            self._folder.name, scheduler, "CPU", properties
        )
        self.note = f"version {genai.__version__}"

    def sample(self, prompts: list[Tokens], job: Job) -> list[Completion]:
        handles = []
        for index, (prompt, length) in enumerate(zip(prompts, job.lengths, strict=True)):
            config = self._genai.GenerationConfig(
                max_new_tokens=length, ignore_eos=True, do_sample=True, logprobs=1, rng_seed=index
            )
            token_ids = self._tensor(np.array([prompt], np.int64))
            handles.append(self._pipeline.add_request(index, token_ids, config))
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        outputs = [handle.read_all()[0] for handle in handles]
        return [
            Completion(prompt, list(output.generated_ids), list(output.generated_log_probs))
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
