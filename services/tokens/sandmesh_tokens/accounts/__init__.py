"""Projects, users, API keys and logins."""
