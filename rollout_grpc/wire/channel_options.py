"""gRPC's settings for both ends of a connection, side by side because they must agree."""

from rollout_grpc.core.limits import MAX_MESSAGE_BYTES

Options = tuple[tuple[str, int], ...]

_BOTH: Options = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A batch of weights then travels as one frame, not as over a hundred.
    ("grpc.http2.max_frame_size", 4 << 20),
    # Pings find a frozen peer, also while a call is quiet. Without the ping timeout, an
    # unanswered one is never acted on.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.http2.ping_timeout_ms", 40_000),
    ("grpc.http2.max_pings_without_data", 0),
)

SERVER_OPTIONS: Options = (
    *_BOTH,
    # By default two servers share a port silently, and each gets some of the calls.
    ("grpc.so_reuseport", 0),
    # By default a client that pings during a quiet call is cut off with "Too many pings".
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default gRPC cancels calls when over 1,000 wait for the event loop to take them, or one
    # has waited for 30 s. The backend's own queue is bounded, and says when to come back.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.server_max_unrequested_time_in_server", 3600),
)

CHANNEL_OPTIONS: Options = (
    *_BOTH,
    # By default `http_proxy` captures even loopback connections.
    ("grpc.enable_http_proxy", 0),
    # A restarted server is found within a second. gRPC's own backoff grows to two minutes, and
    # a new channel would inherit it from the process-wide pool.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
)
