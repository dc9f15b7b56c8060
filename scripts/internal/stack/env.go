//go:build linux

// Package stack starts what is compared: Nexusd and its peers, each with the
// same origin behind it and every part in a process of its own.
package stack

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/mcp"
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
	// Files is the HTTP origin, a shared folder, and Env.Inbox as a writable one.
	Files
)

// FileName is the file in Env.Share that is downloaded.
const FileName = "payload.bin"

const (
	startTimeout = 30 * time.Second
	nodeName     = "bench"
)

// Env is the processes, the network and the folder of one stack. One goroutine starts and stops its processes.
type Env struct {
	proc.Group
	Network *netem.Network
	Dir     string
	// Share is the folder that the Files workload shares.
	Share string
	// Log, if set, gets the output of every broker.
	Log io.Writer

	// dataDirs are those of its brokers, and servers those that a cluster needs.
	dataDirs []string
	servers  []io.Closer
}

// NewEnv makes an empty folder for a stack inside parent.
func NewEnv(parent string, network *netem.Network) (*Env, error) {
	dir, err := os.MkdirTemp(parent, "")
	return &Env{Network: network, Dir: dir}, err
}

// CreateShare makes a folder that holds FileName, and returns the file's content, which no stack can compress.
func CreateShare(dir string, size int) ([]byte, error) {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content) // it never fails
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	// Synced now, the file is not written back in the middle of a measurement.
	return content, atomicfile.WriteFile(filepath.Join(dir, FileName), content, 0o600)
}

// Close ends the stack and removes its files.
func (e *Env) Close() (err error) {
	e.Group.Close()
	for _, server := range e.servers {
		err = errors.Join(err, server.Close())
	}
	for _, dir := range e.dataDirs {
		// A killed broker may leave a folder of sockets elsewhere, which this link names.
		sockets, _ := os.Readlink(filepath.Join(dir, "run", "plugins")) // without it, nothing is removed
		err = errors.Join(err, os.RemoveAll(sockets))
	}
	return errors.Join(err, os.RemoveAll(e.Dir))
}

// Stack is a running stack.
type Stack interface {
	Target() load.Target
	// FilePath returns the path and query at which Target serves the shared file.
	FilePath(ctx context.Context) (string, error)
	// Verify fails if the stack is not what it claims to be.
	Verify(ctx context.Context) error
}

// Path returns the path of a file in Dir.
func (e *Env) Path(name string) string { return filepath.Join(e.Dir, name) }

func (e *Env) write(name, content string) error {
	return os.WriteFile(e.Path(name), []byte(content), 0o600)
}

// WriteMCPConfig writes an MCP config of HTTP servers, whose URLs are by name, and returns its path.
func (e *Env) WriteMCPConfig(urls map[string]string) (string, error) {
	servers := map[string]any{}
	for name, url := range urls {
		servers[name] = map[string]string{"url": url}
	}
	return e.Path("mcp.json"), e.write("mcp.json", string(mcp.Encode(object{"mcpServers": servers})))
}

func (e *Env) run(host *netem.Host, name string, argv ...string) error {
	_, err := e.Start(proc.Spec{Name: name, Argv: argv, Enter: host.Enter})
	return err
}

// serve runs a program and waits until it listens on address.
func (e *Env) serve(ctx context.Context, host *netem.Host, address, name string, argv ...string) error {
	if err := e.run(host, name, argv...); err != nil {
		return err
	}
	return e.awaitPort(ctx, host, address, name)
}

func (e *Env) awaitPort(ctx context.Context, host *netem.Host, address, name string) error {
	return e.Await(ctx, name, startTimeout, func() error {
		conn, err := host.Dial(address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// startOrigin starts the HTTP origin beside the node, and returns its address.
func (e *Env) startOrigin(ctx context.Context) (string, error) {
	address, err := e.Network.Node.FreeAddress(netem.Loopback)
	if err != nil {
		return "", err
	}
	return address, e.serve(ctx, e.Network.Node, address, "the origin", os.Args[0], httpOriginRole, address, e.Share)
}

// target returns the load generator's settings for address. The generator runs on the edge's host.
func (e *Env) target(address string) load.Target {
	return load.Target{
		Address: address, Dial: e.Network.Edge.Dial, Node: nodeName,
		Token: "none-needed-but-as-long-as-a-token-of-the-broker",
	}
}

// tlsTrusting returns client settings that trust the certificate in the file alone.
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
