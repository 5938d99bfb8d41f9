"""The rollout `rollout_grpc` of verl, which finds it by itself. Nothing here is for importing."""
