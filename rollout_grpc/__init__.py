"""A gRPC rollout server for reinforcement learning. Start it with `python -m rollout_grpc.serve`."""
