"""OpenAI's Responses API, with nothing stored between requests."""
