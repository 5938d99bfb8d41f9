"""One model over several processes of one machine. Rank 0 has the engine, and the rest follow."""
