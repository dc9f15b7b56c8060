package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/mcp"
)

func skillCommand(client *api.Client) *cobra.Command {
	var ref string
	// read is a command about the Skill named by its second argument.
	read := func(use, short, list string, show func(io.Writer, mcp.Object), below ...string) *cobra.Command {
		cmd := runtimeCommand(client, use, short, func(args []string) runtimeRequest {
			path := append([]string{"skills", args[0]}, below...)
			for _, file := range args[1:] {
				path = append(path, strings.Split(file, "/")...)
			}
			return runtimeRequest{
				method: http.MethodGet, path: path, query: url.Values{"skill_ref": {ref}}, list: list, print: show,
			}
		})
		cmd.Flags().StringVar(&ref, "skill-ref", "", "the `REF` that the list shows, where Skills share a name")
		return cmd
	}
	return group("skill", "List and read the Skills of an AgentDock node",
		runtimeCommand(client, "list NODE", "List a node's Skills", func([]string) runtimeRequest {
			return runtimeRequest{method: http.MethodGet, path: []string{"skills"}, list: "skills", print: printSkills}
		}),
		read("inspect NODE SKILL", "Show a Skill and its document", "", printSkill),
		read("files NODE SKILL", "List a Skill's files", "files", printSkillFiles, "files"),
		read("file NODE SKILL PATH", "Show one of a Skill's files", "", printSkillFile, "files"),
	)
}

func printSkills(w io.Writer, answer mcp.Object) {
	printRows(w, answer.Array("skills"), "The node has no Skills.",
		[]string{"SKILL", "REF", "FILES", "DESCRIPTION"}, func(skill mcp.Object) []string {
			return []string{
				cmp.Or(skill.Text("skill"), skill.Text("name")), skill.Text("skill_ref"), field(skill, "file_count"),
				skill.Text("description"),
			}
		})
}

func printSkill(w io.Writer, skill mcp.Object) {
	printFields(w, skill, "skill", "name", "description", "skill_ref", "source_type", "plugin_name", "content_digest",
		"file_count")
	if document := field(skill, "document"); document != "" {
		fmt.Fprintln(w)
		printDocument(w, document)
	}
}

func printSkillFiles(w io.Writer, answer mcp.Object) {
	printRows(w, answer.Array("files"), "The Skill has no files.",
		[]string{"PATH", "KIND", "BYTES", "UPDATED"}, func(file mcp.Object) []string {
			return []string{file.Text("path"), file.Text("kind"), field(file, "size_bytes"), file.Text("updated_at")}
		})
}

func printSkillFile(w io.Writer, answer mcp.Object) {
	file := answer.Object("file")
	printDocument(w, file.Text("content"))
	if file.Flag("truncated") {
		fmt.Fprintln(os.Stderr, "The node sent only the start of this file.")
	}
}
