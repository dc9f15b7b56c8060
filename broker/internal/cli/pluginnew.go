package cli

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli/scaffold"
)

func pluginNewCommand() *cobra.Command {
	var language, checkout string
	const short = "Write a new plugin's project, with a test, in the folder NAME"
	cmd := Command("new NAME", short, func(c *Context) (scaffold.Project, error) {
		return scaffold.Write(c.Args[0], language, checkout)
	}, func(c *Context, project scaffold.Project) {
		c.Printf("Wrote the plugin %s, which uses the SDK in %s. Next:\n\n  cd %[1]s\n", project.Name, project.Checkout)
		for _, step := range project.Steps {
			c.Println(" ", step)
		}
	})
	cmd.Example = "  nexusd plugin new weather\n  nexusd plugin new weather --lang python --checkout ~/src/nexusd"
	cmd.Flags().StringVar(&language, "lang", scaffold.Go, "the `language`: go or python")
	cmd.Flags().StringVar(&checkout, "checkout", "",
		"the `folder` with Nexusd's source, which has the SDK (default: the one that you are in, or that built nexusd)")
	return ignoresLogin(cmd)
}
