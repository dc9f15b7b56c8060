package agentlink

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// pollInterval is how often the files are looked at. A change is read once it has lasted for one more interval,
// since an editor may empty a file before it fills it.
const pollInterval = 300 * time.Millisecond

// configFiles has the last good servers of each MCP config file.
type configFiles struct {
	fixed []mcpconfig.Server
	paths []string
	log   zerolog.Logger

	byFile [][]mcpconfig.Server
	// loaded is the stamp from just before the files were last read.
	loaded  string
	problem atomic.Pointer[string]

	mu sync.Mutex
	// envFiles has each that an entry has ever named, since it still holds keys when that entry has gone.
	envFiles []string
}

func loadConfigFiles(config Config) (*configFiles, error) {
	f := &configFiles{fixed: config.Servers, paths: config.ConfigFiles, log: config.Log}
	f.problem.Store(new(string))
	f.addEnvFiles(f.fixed)
	f.loaded = f.stamp()
	for _, path := range f.paths {
		servers, err := mcpconfig.Load(path)
		if err != nil {
			return nil, err
		}
		f.byFile = append(f.byFile, servers)
		f.addEnvFiles(servers)
	}
	return f, nil
}

func (f *configFiles) servers() []mcpconfig.Server { return f.merge(f.byFile) }

func (f *configFiles) merge(byFile [][]mcpconfig.Server) []mcpconfig.Server {
	return append(mcpconfig.Merge(byFile...), f.fixed...)
}

func (f *configFiles) addEnvFiles(servers []mcpconfig.Server) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, server := range servers {
		if server.EnvFile != "" && !slices.Contains(f.envFiles, server.EnvFile) {
			f.envFiles = append(f.envFiles, server.EnvFile)
		}
	}
}

// files lists all that the servers were read from.
func (f *configFiles) files() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Concat(f.paths, f.envFiles)
}

// stamp differs when one of the files does. Polling follows links, replaced folders and network mounts alike.
func (f *configFiles) stamp() string {
	var stamp strings.Builder
	for _, path := range f.files() {
		// A pipe, such as a password manager's, changes whenever it is read.
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			fmt.Fprintln(&stamp, path, info.Size(), info.Mode(), info.ModTime().UnixNano())
		}
	}
	return stamp.String()
}

// watch applies each change until ctx ends, and calls changed when lastProblem differs.
func (f *configFiles) watch(
	ctx context.Context, signals <-chan os.Signal, apply func([]mcpconfig.Server) error, changed func(),
) {
	if len(f.paths) == 0 {
		return
	}
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for seen := f.loaded; ; {
		select {
		case <-ctx.Done():
			return
		case <-signals:
			f.log.Info().Msg("reading the MCP config again")
		case <-ticker.C:
			before := seen
			if seen = f.stamp(); seen == f.loaded || seen != before {
				continue
			}
		}
		f.loaded = f.stamp()
		problem := ""
		if err := f.reload(apply); err != nil {
			problem = "The last good configuration stays in use: " + strings.ReplaceAll(err.Error(), "\n", "; ") + "."
			f.log.Warn().Err(err).Msg("the MCP config has a fault; keeping the last good configuration")
		}
		if *f.problem.Swap(&problem) != problem {
			changed()
		}
	}
}

// lastProblem says why the last save was not applied in full, or is empty.
func (f *configFiles) lastProblem() string { return *f.problem.Load() }

// reload keeps the last good state of a file that cannot be read, and of an entry that has become unusable.
func (f *configFiles) reload(apply func([]mcpconfig.Server) error) (problems error) {
	next := slices.Clone(f.byFile)
	for i, path := range f.paths {
		if info, err := os.Stat(path); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
			continue // it has been read, and may have no writer
		}
		servers, err := mcpconfig.Load(path)
		problems = errors.Join(problems, err)
		if err != nil {
			continue
		}
		f.addEnvFiles(servers)
		for j, server := range servers {
			// Demanding a sandbox is a decision, not a mistake.
			if server.Problem == nil || errors.Is(server.Problem, mcpconfig.ErrSandbox) {
				continue
			}
			wasGood := func(old mcpconfig.Server) bool { return old.Name == server.Name && old.Problem == nil }
			if at := slices.IndexFunc(f.byFile[i], wasGood); at >= 0 {
				servers[j] = f.byFile[i][at]
				problems = errors.Join(problems, fmt.Errorf("MCP config %s, %q: %w", path, server.Name, server.Problem))
			}
		}
		next[i] = servers
	}
	if err := apply(f.merge(next)); err != nil {
		return errors.Join(problems, err)
	}
	f.byFile = next
	return problems
}
