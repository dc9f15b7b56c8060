//go:build linux

// Package stack starts what is compared: Nexusd and its peers, each with the
// same origin behind it and every part in a process of its own.
package stack

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// Workload says what serves the tool on the node.
type Workload int

// The workloads.
const (
	// Library is a Go handler inside the node. The peer has an HTTP origin instead.
	Library Workload = iota
	// HTTP is the HTTP origin.
	HTTP
	// Stdio is the origin on standard input and output.
	Stdio
	// Files is the HTTP origin and a shared folder.
	Files
)

// FileName is the file in Env.Share that is downloaded.
const FileName = "payload.bin"

const (
	startTimeout = 30 * time.Second
	nodeName     = "bench"
)

// Programs are the paths of what the stacks run.
type Programs struct{ Self, Nexusd, Agentlink, HelloPlugin, MCPProxy string }

// FindPrograms returns this program, and those that were built into its folder.
func FindPrograms() (Programs, error) {
	self, err := os.Executable()
	bin := filepath.Dir(self)
	return Programs{
		Self: self, Nexusd: filepath.Join(bin, "nexusd"), Agentlink: filepath.Join(bin, "agentlink"),
		HelloPlugin: filepath.Join(bin, "hello-plugin"),
	}, err
}

// Env is where one stack runs.
type Env struct {
	proc.Group
	Programs Programs
	Network  *netem.Network
	// Dir is an empty folder of the stack's own.
	Dir   string
	Share string
}

// Close ends the stack and removes its files.
func (s *Env) Close() error {
	s.Group.Close()
	// A killed broker may leave a folder of sockets elsewhere, which this link names.
	sockets, _ := os.Readlink(filepath.Join(s.path(dataDir), "run", "plugins")) // without it, nothing is removed
	return errors.Join(os.RemoveAll(sockets), os.RemoveAll(s.Dir))
}

// Stack is a running stack.
type Stack interface {
	Target() load.Target
	// FilePath returns the path and query at which Target serves the shared file.
	FilePath(ctx context.Context) (string, error)
	// Verify fails if the stack is not what it claims to be.
	Verify(ctx context.Context) error
}

func (s *Env) path(name string) string { return filepath.Join(s.Dir, name) }

func (s *Env) write(name, content string) error {
	return os.WriteFile(s.path(name), []byte(content), 0o600)
}

func (s *Env) run(host *netem.Host, name string, argv ...string) error {
	_, err := s.Start(proc.Spec{Name: name, Argv: argv, Enter: host.Enter})
	return err
}

// serve runs a program and waits until it listens on address.
func (s *Env) serve(ctx context.Context, host *netem.Host, address, name string, argv ...string) error {
	if err := s.run(host, name, argv...); err != nil {
		return err
	}
	return s.awaitPort(ctx, host, address, name)
}

func (s *Env) awaitPort(ctx context.Context, host *netem.Host, address, name string) error {
	return s.Await(ctx, name, startTimeout, func() error {
		conn, err := host.Dial(address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// startOrigin starts the HTTP origin beside the node, and returns its address.
func (s *Env) startOrigin(ctx context.Context) (string, error) {
	address, err := s.Network.Node.FreeAddress(netem.Loopback)
	if err != nil {
		return "", err
	}
	return address, s.serve(ctx, s.Network.Node, address, "the origin", s.Programs.Self, httpOriginRole, address,
		s.Share)
}

// target is the client's way to address. The client sits beside the edge.
func (s *Env) target(address string) load.Target {
	return load.Target{
		Address: address, Dial: s.Network.Edge.Dial, Node: nodeName,
		Token: "none-needed-but-as-long-as-a-token-of-the-broker",
	}
}

// trusting returns client settings that trust the certificate in the file alone.
func tlsTrusting(certificateFile string) (*tls.Config, error) {
	certificate, err := os.ReadFile(certificateFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(certificate) {
		return nil, errors.New("no certificate in " + certificateFile)
	}
	return &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS13}, nil
}
