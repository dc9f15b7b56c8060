package cli

import (
	"fmt"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func jobCommand() *cobra.Command {
	var all bool
	list := Command("list", "Show the long calls, handles and tasks that run", func(c *Context) ([]admin.Job, error) {
		list, err := api.ListJobs.WithQuery(url.Values{"all": {strconv.FormatBool(all)}}).Call(c, c.Client)
		return list.Jobs, err
	}, printJobs)
	list.Flags().BoolVar(&all, "all", false, "also show ended ones whose results are stored")
	return cliutil.Group("job", "See and cancel long work", list,
		eachCommand("cancel HANDLE...", "Cancel jobs", api.CancelJob, printCancelled))
}

func printJobs(c *Context, jobs []admin.Job) {
	header := []string{"HANDLE", "WHO", "TOOL", "NODE", "STATUS", "STARTED", "PROGRESS"}
	jobUsers.printList(c, jobs, "No job is running.", header, func(j admin.Job) []string {
		progress := ""
		if j.Progress != nil {
			progress = j.Progress.String()
		}
		return []string{j.Handle, j.Who, j.Tool, j.Where(), string(j.Status), LocalTime(j.StartedAt), progress}
	})
}

func printCancelled(c *Context, j admin.Job) {
	c.Println(cliutil.OneLine(fmt.Sprintf("Cancelled %s, the call of %s by %q.", j.Handle, j.Tool, j.Who)))
}
