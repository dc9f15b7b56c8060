//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

type machine struct {
	CPU        string `json:"cpu"`
	Cores      int    `json:"cores"`
	Kernel     string `json:"kernel"`
	Congestion string `json:"tcp_congestion_control"`
	SendBuffer string `json:"tcp_wmem"`
}

func describeMachine() machine {
	setting := func(name string) string {
		value, _ := os.ReadFile("/proc/sys/" + name) // shown as unknown
		return cmp.Or(strings.Join(strings.Fields(string(value)), " "), "unknown")
	}
	cpuInfo, _ := os.ReadFile("/proc/cpuinfo") // likewise
	return machine{
		CPU: cmp.Or(proc.Field(cpuInfo, "model name"), runtime.GOARCH), Cores: runtime.NumCPU(),
		Kernel: setting("kernel/osrelease"), Congestion: setting("net/ipv4/tcp_congestion_control"),
		SendBuffer: setting("net/ipv4/tcp_wmem"),
	}
}

// requirement is a program that must be installed.
type requirement struct {
	program, debianPackage string
	// versionFlag is empty if the version does not bear on the figures.
	versionFlag string
}

var peerRequirements = map[string][]requirement{
	nginxPeer: {
		{"nginx", "nginx", "-v"}, {"ssh", "openssh-client", "-V"}, {"ssh-keygen", "openssh-client", ""},
		{"sshd", "openssh-server", ""},
	},
	proxyPeer: {{"node", "nodejs", "--version"}, {"npm", "npm", ""}},
}

// findPrograms fails before anything is measured if the chosen measures lack
// something. It returns the versions of what they use.
func (b *bench) findPrograms(ctx context.Context, chosen []measure) (map[string]string, error) {
	// Debian keeps nginx and sshd off an ordinary user's path.
	if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
		return nil, err
	}

	versions := map[string]string{"go": runtime.Version()}
	for _, m := range chosen {
		withPeer := slices.Contains(b.stacksOf(m), peerStack)
		var needed []requirement
		if withPeer {
			needed = append(needed, peerRequirements[m.peer]...)
		}
		if m.link != (netem.Link{}) {
			if os.Geteuid() != 0 {
				return nil, fmt.Errorf("%s makes network namespaces, which needs root; use sudo, or choose other "+
					"measures with --only", m.name)
			}
			needed = append(needed, requirement{"ip", "iproute2", ""})
		}
		for _, r := range needed {
			if err := r.find(ctx, versions); err != nil {
				return nil, fmt.Errorf("%s: %w", m.name, err)
			}
		}
		if withPeer && m.peer == proxyPeer {
			program, err := stack.InstallMCPProxy(ctx)
			if err != nil {
				return nil, err
			}
			b.mcpProxy = program
			versions[proxyPeer] = stack.MCPProxyVersion
		}
	}
	return versions, nil
}

func (r requirement) find(ctx context.Context, versions map[string]string) error {
	if _, err := exec.LookPath(r.program); err != nil {
		return fmt.Errorf("%s is missing; install it (on Debian: apt-get install %s)", r.program, r.debianPackage)
	}
	if r.versionFlag == "" {
		return nil
	}
	out, err := proc.Command(ctx, r.program, r.versionFlag).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s does not run: %w: %s", r.program, err, out)
	}
	version, _, _ := strings.Cut(strings.TrimSpace(string(out)), ",")
	versions[r.program] = strings.TrimPrefix(version, "nginx version: nginx/")
	return nil
}
