package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost/folder"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func pluginInstallCommand() *cobra.Command {
	var dryRun bool
	const short = "Copy a plugin's program or folder into the broker and start it; it runs with the broker's rights"
	cmd := Command("install FILE", short, func(c *Context) (pluginhost.Info, error) {
		route := api.InstallPlugin
		if dryRun {
			route = api.InspectPlugin
		}
		return sendPlugin(c.Args[0], func(body io.Reader) (pluginhost.Info, error) {
			return route.Send(c, c.Client, body)
		})
	}, printInstalled)
	cmd.Example = "  nexusd plugin install ./hello\n  nexusd plugin install --dry-run ./folder-with-a-launcher"
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only show what it asks for; this still runs its program")
	return hostOnly(cmd)
}

// sendPlugin gives send a program as it is, and a folder as a tar.
func sendPlugin(path string, send func(io.Reader) (pluginhost.Info, error)) (plugin pluginhost.Info, _ error) {
	file, err := os.Open(path)
	if err != nil {
		return plugin, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.IsDir() {
		return send(file)
	}
	if err := folder.CheckLauncher(os.DirFS(path)); err != nil {
		return plugin, fmt.Errorf("%s: %w", path, err)
	}
	archive, toArchive := io.Pipe()
	var packing sync.WaitGroup
	var packErr error
	packing.Go(func() {
		packErr = folder.Pack(toArchive, os.DirFS(path))
		toArchive.CloseWithError(packErr)
	})
	plugin, err = send(archive)
	_ = archive.Close() // it cannot fail
	packing.Wait()
	if packErr != nil && !errors.Is(packErr, io.ErrClosedPipe) {
		return plugin, fmt.Errorf("%s: %w", path, packErr)
	}
	return plugin, err
}

func printInstalled(c *Context, plugin pluginhost.Info) {
	title := cliutil.OneLine(plugin.Name + " " + plugin.Version)
	if plugin.State == pluginhost.NotInstalled {
		c.Printf("This would install %s. Nothing was changed.\n", title)
	} else {
		c.Printf("Installed %s. It is running.\n", title)
	}
	rows := [][]string{{"SHA-256", plugin.SHA256}}
	for _, fact := range plugin.Summary() {
		rows = append(rows, []string{fact.Label, fact.Text})
	}
	c.Table(rows)
}
