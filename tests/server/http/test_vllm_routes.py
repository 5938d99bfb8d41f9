"""The routes that vLLM has and OpenAI has not."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from rollout_client.testing import RolloutServer
from tests.support.http import http_client
from tests.support.models import oracle_logits, oracle_logprobs

WAITING = {"prompt": [1], "min_policy_version": 10**9}


def test_the_token_route_gives_each_tokens_candidates(served, chat_model):
    params = {"max_tokens": 5, "top_k": 4, "temperature": 0.7, "logprobs": 2, "ignore_eos": True}
    params["seed"] = 0  # Other tokens could meet two logits that rounding puts in either order.
    reply = served.post("/inference/v1/generate", token_ids=[1, 2], sampling_params=params)
    (choice,) = reply["choices"]
    logits = oracle_logits(chat_model, [1, 2], choice["token_ids"]) / 0.7
    rows = logits, choice["token_ids"], choice["sampling_mask"], choice["logprobs"]["content"]
    for row, token, mask, entry in zip(*rows, strict=True):
        assert sorted(mask) == sorted(row.topk(4).indices.tolist())
        expected = (row[token] - row[mask].logsumexp(0)).item()
        assert (entry["token_id"], entry["logprob"]) == (token, pytest.approx(expected, abs=1e-4))
        listed = [top["token_id"] for top in entry["top_logprobs"]]
        assert listed == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))


def test_the_nccl_routes_point_to_the_adapter(served):
    vllm = pytest.importorskip("trl.generation.async_vllm_client").AsyncVLLMClient(served.url)
    assert vllm.get_max_model_len() == 4096
    with pytest.raises(Exception, match=r"400.*rollout_client\.trl"):
        vllm.init_weight_transfer_engine({})


def test_pause_keeps_or_aborts_and_abort_goes_by_id(served):
    with ThreadPoolExecutor() as pool:
        first, second = (
            pool.submit(served.post, "/v1/completions", **WAITING, request_id=name) for name in "ab"
        )
        served.wait_for_load(2)
        served.post("/pause?mode=keep&clear_cache=false")
        assert served.grpc.info().paused
        empty = served.post("/abort_requests", request_ids=[])
        assert served.post("/abort_requests", request_ids=["a"]) == {"aborted": 1}
        assert (first.result()["id"], second.done()) == ("a", False)
        served.post("/pause")
        assert second.result()["choices"][0]["finish_reason"] == "abort"
    served.post("/resume")
    assert not served.grpc.info().paused
    assert (empty["aborted"], "Nothing was aborted" in empty["message"]) == (0, True)
    assert served.http.post("/pause?mode=soon").json()["error"]["param"] == "mode"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/pause?wait_for_inflight_requests=true", None, "wait_for_inflight_requests"),
        ("/pause", {"mode": "keep"}, "mode"),
        ("/sleep", {"level": 2}, "level"),
        ("/wake_up?tags=graphs", None, "tags[0]"),
        ("/abort_requests?request_id=a", {}, "request_id"),
    ],
)
def test_a_control_route_passes_over_no_option(served, path, body, param):
    reply = served.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    info = served.grpc.info()
    assert (info.paused, info.sleep_level) == (False, 0)


def test_sleep_and_a_reset_empty_the_prefix_cache(served):
    def cached():
        reply = served.post("/v1/completions", prompt="A prompt to cache", max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 16]
    served.post("/reset_prefix_cache")
    assert cached() == 0
    served.post("/sleep?level=1")
    assert served.grpc.info().sleep_level == 1
    served.post("/wake_up?tags=weights")
    assert served.http.get("/is_sleeping").json() == {"is_sleeping": True}
    served.post("/wake_up?tags=weights&tags=kv_cache")
    assert served.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert cached() == 0


def test_a_pause_can_wait_for_the_running_samples(served):
    body = {"prompt": "a", "max_tokens": 600, "ignore_eos": True, "stream": True}
    finished = served.grpc.info().counters.finished_samples
    with served.http.stream("POST", "/v1/completions", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        served.post("/pause?mode=wait")
        assert served.http.get("/is_paused").json() == {"is_paused": True}
        assert served.grpc.info().counters.finished_samples == finished + 1
        assert '"finish_reason":"length"' in "".join(lines)
    served.post("/resume")


def test_the_tokenizer_is_served(served, tokenizer):
    text = "né <|pad|>ok" * 1000
    reply = served.post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert reply["tokens"] == tokenizer.encode(text)
    assert reply["token_strs"] == tokenizer.tokenize(text)
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"] == 4096
    assert served.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}

    chat = {"messages": [{"role": "user", "content": "?"}], "tools": [{"function": {"name": "f"}}]}
    sampled = served.post("/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    assert served.post("/tokenize", **chat)["tokens"] == sampled["prompt_token_ids"]

    info = served.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (
        tokenizer.eos_token,
        tokenizer.chat_template,
    )
    for path, body, param in (
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a"} | chat, "messages"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
    ):
        assert served.http.post(path, json=body).json()["error"]["param"] == param


@pytest.fixture(scope="module")
def adapted(chat_model, adapter_root):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(chat_model), config)
    model.save_pretrained(adapter_root / "run 1")
    return model


def test_an_adapter_under_the_root_is_served_as_a_model(served, adapted, adapter_root, chat_folder):
    for path in ("run 1", str(adapter_root / "run 1")):
        served.post("/v1/load_lora_adapter", lora_name="v1", lora_path=path, load_inplace=False)
    assert [card["id"] for card in served.http.get("/v1/models").json()["data"]] == [
        chat_folder,
        "v1",
    ]
    body = {"model": "v1", "prompt": [1, 2], "logprobs": 0, "return_token_ids": True}
    (choice,) = served.post("/v1/completions", **body)["choices"]
    expected = oracle_logprobs(adapted, [1, 2], choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)

    served.post("/v1/unload_lora_adapter", lora_name="v1")
    assert served.http.post("/v1/completions", json=body).status_code == 404


def test_no_path_leads_out_of_the_root(served, adapted, adapter_root):
    outside = adapter_root.with_name(adapter_root.name + "-outside")
    adapted.save_pretrained(outside)
    (adapter_root / "link").symlink_to(outside)
    (adapter_root / "linked files").mkdir()
    for file in outside.iterdir():
        (adapter_root / "linked files" / file.name).symlink_to(file)

    for path in (outside, f"../{outside.name}", outside / "missing", "link", "linked files"):
        body = {"lora_name": "a", "lora_path": str(path)}
        reply = served.http.post("/v1/load_lora_adapter", json=body)
        assert (reply.status_code, "--adapter-root" in reply.text) == (403, True), path
    assert served.grpc.info().adapters == ()


def test_without_a_root_nothing_is_loaded_by_path(chat_folder, adapted, adapter_root):
    with RolloutServer(chat_folder, http=True) as server, http_client(server.http_url) as http:
        assert http.get("/server_info").json()["vllm_config"]["lora_config"] is None
        body = {"lora_name": "a", "lora_path": str(adapter_root / "run 1")}
        reply = http.post("/v1/load_lora_adapter", json=body)
        assert (reply.status_code, "--adapter-root" in reply.text) == (400, True)
