// Package prompt writes the text that an owner pastes into an agent's session.
package prompt

import (
	"embed"
	"strings"
	"text/template"
)

//go:embed prompt.md agent.sh
var files embed.FS

var prompt = template.Must(template.ParseFS(files, "prompt.md", "agent.sh"))

// Fields are what differs between prompts.
type Fields struct {
	// Name must be safe as a file's name and as a word of the shell. The others go only into quoted here-documents.
	Name     string
	URL, Key string
	// CA is a self-signed broker's, as PEM, or empty.
	CA string
	// Marker is the line that asks for the key NAME.
	Marker string
}

// Run is the command that starts the agent's script.
func (f Fields) Run() string { return "sh ~/.nexusd/agents/" + f.Name + ".sh" }

// Write returns the connect prompt, in Markdown.
func Write(f Fields) (string, error) {
	var text strings.Builder
	err := prompt.Execute(&text, f)
	return text.String(), err
}
