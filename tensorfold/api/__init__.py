"""HTTP: routes, and OpenAI's wire shapes as thin translations onto the engine."""
