"""The routes of models that give vectors or scores: embeddings and reranking."""
