//go:build linux

package main

import (
	"maps"
	"slices"

	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const compressedSSH = "nginx-ssh-c"

// rivals are the stacks that may beat nginx + ssh at its job. HAProxy with rathole is left out: one of these was
// faster for calls, for downloads and for results of every size.
var rivals = map[string]stack.Peer{
	"haproxy-ssh":   {Proxy: stack.HAProxy},
	"nginx-rathole": {Tunnel: stack.Rathole},
	compressedSSH:   {Tunnel: stack.CompressedSSH},
}

// strongRivals are those that can be the fastest where compression is of no use.
var strongRivals = []string{"haproxy-ssh", "nginx-rathole"}

func rivalNames() []string { return slices.Sorted(maps.Keys(rivals)) }

func isRival(name string) bool {
	_, found := rivals[name]
	return found
}

// tunnelNeeds leaves out rathole itself, which the benchmark installs.
func tunnelNeeds(peer stack.Peer) []requirement {
	proxy := requirement{"nginx", "nginx", "-v"}
	if peer.Proxy == stack.HAProxy {
		proxy = requirement{"haproxy", "haproxy", "-v"}
	}
	if peer.Tunnel == stack.Rathole {
		return []requirement{proxy, {"openssl", "openssl", ""}}
	}
	return []requirement{
		proxy, {"ssh", "openssh-client", "-V"}, {"ssh-keygen", "openssh-client", ""}, {"sshd", "openssh-server", ""},
	}
}
