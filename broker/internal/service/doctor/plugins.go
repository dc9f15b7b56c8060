package doctor

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
)

func checkPlugins(plugins []pluginhost.Info, quota int64) (found findings) {
	var running []string
	for _, p := range plugins {
		fix := fmt.Sprintf(
			`"nexusd plugin list" shows its last output. Mend that and run "nexusd plugin restart %[1]s", or run "nexusd plugin disable %[1]s".`, p.Name)
		switch cause := cmp.Or(p.LastError, "it has just ended"); {
		case p.State == pluginhost.Disabled:
			continue
		case p.State == pluginhost.CrashLoop:
			found = append(found, pluginCheck.Failed(fix, "%s keeps crashing: %.300s.", p.Name, cause))
		case p.State == pluginhost.Restarting:
			found = append(found, pluginCheck.Warned(fix, "%s is being started again: %.300s.", p.Name, cause))
		case p.State != pluginhost.Running:
			found = append(found,
				pluginCheck.Warned("Look again in a moment; its calls wait meanwhile.", "%s is %s.", p.Name, p.State))
		case p.Restarts > 0:
			running = append(running, fmt.Sprintf("%s (restarts: %d)", p.Name, p.Restarts))
		default:
			running = append(running, p.Name)
		}
		if p.StoredBytes > quota-quota/10 {
			found = append(found,
				pluginCheck.Warned("Delete some of its data, or start the broker with a larger --plugin-quota.",
					"%s stores %s, of the %s that it may.", p.Name, humanize.IBytes(uint64(p.StoredBytes)),
					humanize.IBytes(uint64(quota))))
		}
	}
	if len(running) > 0 || len(found) == 0 {
		found = append(findings{pluginCheck.Passed("Running: %s.", cmp.Or(strings.Join(running, ", "), "none"))},
			found...)
	}
	return found
}
