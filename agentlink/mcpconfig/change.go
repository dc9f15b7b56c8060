package mcpconfig

// Change edits a Dynamic. A nil field stays as it is, and an empty one is cleared.
type Change struct {
	Description *string            `json:"description,omitempty"`
	URL         *string            `json:"url,omitempty"`
	Command     *string            `json:"command,omitempty"`
	Args        *[]string          `json:"args,omitempty"`
	Cwd         *string            `json:"cwd,omitempty"`
	HeaderEnv   *map[string]string `json:"header_env,omitempty"`
	EnvFromEnv  *map[string]string `json:"env_from_env,omitempty"`
	TimeoutMS   *int               `json:"timeout_ms,omitempty"`
	Isolation   *Isolation         `json:"isolation,omitempty"`
}

// Apply returns d with the change made. It does not check the result.
func (c Change) Apply(d Dynamic) Dynamic {
	replace(&d.Description, c.Description)
	replace(&d.URL, c.URL)
	replace(&d.Command, c.Command)
	replace(&d.Args, c.Args)
	replace(&d.Cwd, c.Cwd)
	replace(&d.HeaderEnv, c.HeaderEnv)
	replace(&d.EnvFromEnv, c.EnvFromEnv)
	replace(&d.TimeoutMS, c.TimeoutMS)
	replace(&d.Isolation, c.Isolation)
	return d
}

func replace[T any](field, with *T) {
	if with != nil {
		*field = *with
	}
}
