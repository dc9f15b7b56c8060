package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/home"
)

const (
	dataDirFlag = "data-dir"
	brokerFlag  = "broker"

	dataDirVariable = "NEXUS_DATA_DIR"
	brokerVariable  = "NEXUS_BROKER"

	// localAnnotation marks a command whose Client is that of the data directory, whatever login there is.
	localAnnotation = "local"
)

func addTargetFlags(root *cobra.Command, defaultDir string) {
	flags := root.PersistentFlags()
	flags.String(dataDirFlag, defaultDir, "the broker's data directory")
	flags.String(brokerFlag, "", "use the login to this `URL`, also on a machine that has a broker of its own")
	// Either flag outranks both variables, so a variable must not count as typed.
	for _, name := range []string{dataDirFlag, brokerFlag} {
		flags.Lookup(name).Annotations = map[string][]string{cliutil.NoVariable: {"true"}}
	}
	_ = flags.Lookup(dataDirFlag).Value.Set(cmp.Or(variable(dataDirVariable), defaultDir)) // any text will do
}

// target says which broker a command is for: the one that --data-dir or --broker names, or else that of the default
// data directory if it exists, or else that of the login. So a login never changes what a script on a broker's host
// does.
type target struct {
	dataDir string
	// dirNamed and broker are what a flag says or, without either flag, what the variables say.
	dirNamed bool
	broker   string
}

func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// newTarget takes what was typed for the two flags.
func newTarget(defaultDir, dir, broker string) target {
	if dir == "" && broker == "" {
		dir, broker = variable(dataDirVariable), variable(brokerVariable)
	}
	// An empty one must not mean the current folder.
	return target{cmp.Or(home.Expand(cmp.Or(dir, defaultDir)), os.DevNull), dir != "", broker}
}

// targetOf reads a command line that has been parsed.
func targetOf(cmd *cobra.Command) target {
	dir, typed := cmd.Flag(dataDirFlag), ""
	if dir.Changed {
		typed = dir.Value.String()
	}
	return newTarget(dir.DefValue, typed, cmd.Flag(brokerFlag).Value.String())
}

// targetIn reads one that cannot be parsed yet, for which its commands must be known.
func targetIn(root *cobra.Command, args []string) target {
	typed := map[string]string{}
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		name, value, hasValue := strings.Cut(args[i], "=")
		if !hasValue && i+1 < len(args) {
			value = args[i+1]
		}
		typed[name] = value
	}
	return newTarget(root.Flag(dataDirFlag).DefValue, typed["--"+dataDirFlag], typed["--"+brokerFlag])
}

// isLocal reports whether the data directory wins over a login.
func (t target) isLocal() bool {
	return t.broker == "" && (t.dirNamed || mayHoldBroker(runtime.GOOS, t.dataDir))
}

// mayHoldBroker is false on Windows, which runs none, and where the program itself may be kept in that folder.
func mayHoldBroker(system, dir string) bool {
	_, err := os.Lstat(dir)
	return system != "windows" && !errors.Is(err, fs.ErrNotExist)
}

// howToUse tells the user of a local target how to reach their login's broker.
func (t target) howToUse(login *savedLogin) string {
	always := "set " + brokerVariable + " to that URL"
	if t.dirNamed { // the two variables cannot be set together
		always = "unset " + dataDirVariable + " and " + always
	}
	return fmt.Sprintf("For your login, add --broker %s, or %s.", login.URL, always)
}

// unusedLogin is a line about a login that the default data directory outranks, or "" if there is none.
func (t target) unusedLogin() string {
	if t.dirNamed || !t.isLocal() {
		return ""
	}
	login, _ := readLogin() // a damaged one must not stop a script on the host
	if login == nil {
		return ""
	}
	return fmt.Sprintf("Using this machine's broker in %s. %s\n", t.dataDir, t.howToUse(login))
}

// login returns the one that the command uses, or nil for the data directory.
func (t target) login() (*savedLogin, error) {
	switch {
	case t.dirNamed && t.broker != "":
		return nil, errors.New("--data-dir and --broker, or their variables, name two brokers; give one of the flags")
	case t.isLocal():
		return nil, nil
	}
	login, err := readLogin()
	if err = cmp.Or(err, checkBroker(login, t.broker)); err != nil {
		return nil, err
	}
	return login, nil
}

func (t target) client() (*api.Client, error) {
	login, err := t.login()
	if login == nil || err != nil {
		return &api.Client{DataDir: t.dataDir}, err
	}
	return login.client()
}

// connect returns a command's client. Where the user may have another broker in mind, it says which one that is.
func connect(cmd *cobra.Command) (*api.Client, error) {
	if cmd.Annotations[localAnnotation] != "" {
		return &api.Client{DataDir: cmd.Flag(dataDirFlag).Value.String()}, nil
	}
	t := targetOf(cmd)
	client, err := t.client()
	switch {
	case err != nil || t.dirNamed || t.broker != "":
	case client.Remote == nil:
		cmd.PrintErr(t.unusedLogin())
	case isatty.IsTerminal(os.Stderr.Fd()):
		client.Remote.BeforeChange = sync.OnceFunc(func() { cmd.PrintErrf("Using %s\n", client.Remote.URL) })
	}
	return client, err
}

// ignoresLogin marks a command that calls no broker, or only that of the data directory.
func ignoresLogin(cmd *cobra.Command) *cobra.Command {
	cmd.Annotations = map[string]string{localAnnotation: "true"}
	return cmd
}

var errWindows = errors.New(`a broker runs on Linux and macOS; on Windows, manage one with "nexusd login URL"`)

// runsBroker marks a command that starts a broker on this machine.
func runsBroker(cmd *cobra.Command) *cobra.Command {
	if runtime.GOOS == "windows" {
		cmd.PreRunE = func(*cobra.Command, []string) error { return errWindows }
	}
	return ignoresLogin(cmd)
}

// hostOnly marks a command that a login cannot run. It is refused before it asks for anything or makes a file.
func hostOnly(cmd *cobra.Command) *cobra.Command {
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error { return checkOnHost(cmd) }
	return cmd
}

func checkOnHost(cmd *cobra.Command) error {
	t := targetOf(cmd)
	login, err := t.login()
	switch {
	case login != nil:
		return fmt.Errorf("%q works only on the broker's host, and not through your login to %s; run it there, "+
			"or for a broker on this machine add --data-dir %s", cmd.CommandPath(), login.URL, t.dataDir)
	case runtime.GOOS == "windows":
		return errWindows
	}
	return err
}
