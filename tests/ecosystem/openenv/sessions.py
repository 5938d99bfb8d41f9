"""OpenEnv sessions for the harness trainer. It is a module, because TRL's worker imports it."""

import os

import httpx
from openai import OpenAI
from openenv.core.env_server.mcp_types import Tool
from openenv.core.harness import (
    ResourceSession,
    ResourceSessionFactory,
    ToolResult,
    TrainingTrace,
    VerifyResult,
)


class Session(ResourceSession):
    def __init__(self, task):
        self.task = task

    def initial_messages(self):
        return list(self.task)

    def list_tools(self):
        schema = {"type": "object", "properties": {"number": {"type": "integer"}}}
        return [Tool(name=name, description=name, input_schema=schema) for name in TOOLS]

    def call_tool(self, name, arguments):
        return ToolResult(data=TOOLS[name](arguments["number"]))

    def verify(self, transcript, final_state=None):
        said = "".join(m.get("content") or "" for m in transcript if m["role"] == "assistant")
        return VerifyResult(env_reward=sum(map(ord, said)) % 100 / 100)

    def close(self):
        pass


TOOLS = {"double": lambda number: 2 * number, "count": lambda number: number}


class Sessions(ResourceSessionFactory):
    """TRL samples each turn of these."""

    def create(self, task, seed=None, episode_id=None):
        return Session(task)


class AgentSession(Session):
    """An agent that knows only OpenAI's API, behind OpenEnv's capture proxy."""

    def __init__(self, task, proxy, engine):
        super().__init__(task)
        self._proxy = httpx.Client(base_url=proxy, timeout=120, trust_env=False)
        self._id = self._proxy.post("/sessions", json=engine).json()["session_id"]
        self._agent = OpenAI(base_url=f"{proxy}/v1", api_key=self._id, max_retries=0)

    def wait_for_completion(self, timeout_s=None):
        messages = self.initial_messages()
        for _ in range(2):
            reply = self._agent.chat.completions.create(
                model="agent", messages=messages, max_tokens=6
            )
            messages += [
                {"role": "assistant", "content": reply.choices[0].message.content},
                {"role": "user", "content": "More"},
            ]
        return 0

    def fetch_training_trace(self):
        entries = self._proxy.get(f"/sessions/{self._id}/trace_entries").json()["entries"]
        return TrainingTrace.from_entries(entries)

    def close(self):
        self._proxy.delete(f"/sessions/{self._id}")
        self._agent.close()
        self._proxy.close()


class AgentSessions(ResourceSessionFactory):
    """It has the attributes of Harbor's factory. A `fixed_model` is asked for whatever they say."""

    def __init__(self, proxy, *, sampling, llm_url="", model="", api_key="", fixed_model=""):
        self.llm_url, self.model, self.api_key = llm_url, model, api_key
        self._proxy, self._sampling, self._fixed_model = proxy, sampling, fixed_model

    def create(self, task, seed=None, episode_id=None):
        engine = {"llm_url": self.llm_url, "api_key": self.api_key, "sampling": self._sampling}
        return AgentSession(task, self._proxy, engine | {"model": self._fixed_model or self.model})


def logged(log, factory, **arguments):
    """A forked worker's output goes where pytest does not look."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    return factory(**arguments)


def sessions_without_an_address(sampling):
    return Sessions()
