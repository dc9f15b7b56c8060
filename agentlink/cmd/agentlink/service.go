package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/internal/service"
	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/private"
)

func serviceCommand(stateDir *string) *cobra.Command {
	return cliutil.Group("service", "Have the system start agentlink, and keep it running",
		installCommand(stateDir), uninstallCommand(stateDir), hostedRunCommand(stateDir))
}

func uninstallCommand(stateDir *string) *cobra.Command {
	var userName string
	cmd := &cobra.Command{
		Use: "uninstall", Short: "Stop and remove the service. The pairing stays.", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			manager, err := service.NewManager()
			if err != nil {
				return err
			}
			if err := manager.Uninstall(cmd.Context()); err != nil {
				return err
			}
			if account, err := serviceAccount(userName); err == nil {
				*stateDir = stateDirOf(cmd, account)
			}
			if err := service.RemoveSettings(*stateDir); err != nil {
				return err
			}
			return cliutil.Print(cmd, map[string]bool{"removed": true}, func(w io.Writer) {
				fmt.Fprintln(w, "The service is stopped and removed. The pairing stays.")
			})
		},
	}
	cmd.Flags().StringVar(&userName, "user", "",
		"the `account` of a system service, whose kept variables are removed too (default: who typed sudo)")
	return cmd
}

// hostedRunCommand is what a service starts: "run", in the folder and with the variables that "install" saved.
func hostedRunCommand(stateDir *string) *cobra.Command {
	cmd := runCommand(stateDir)
	run := cmd.RunE
	cmd.Hidden = true
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return service.Host(cmd.Context(), func(ctx context.Context, logTo io.Writer) error {
			cmd.SetContext(ctx)
			cmd.SetErr(logTo)
			if err := restoreSettings(cmd, *stateDir); err != nil {
				return err
			}
			return run(cmd, args)
		})
	}
	return cmd
}

func restoreSettings(cmd *cobra.Command, stateDir string) error {
	log, err := cliutil.Logger(cmd)
	if err != nil {
		return err
	}
	settings, err := service.LoadSettings(stateDir)
	if err != nil {
		return err
	}
	for name, value := range settings.Env {
		if err := os.Setenv(name, value); err != nil {
			return fmt.Errorf("the variable %q: %w", name, err)
		}
	}
	if err := os.Chdir(settings.Dir); err != nil {
		log.Warn().Err(err).
			Msg("cannot enter the folder from which the service was installed; a server's relative paths will not work")
	}
	return nil
}

func installCommand(stateDir *string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install [flags] [-- COMMAND ARGS...]",
		Short: `Install and start a service that does what "agentlink run" would`,
		Long: "Install and start a service that does what \"agentlink run\" would with the same flags, in place of " +
			"an earlier one.\n" +
			"It is your own user's service. With sudo, and on Windows, it is a system service that runs as --user.",
		Example:     strings.ReplaceAll(runExamples, " run ", " service install "),
		Annotations: map[string]string{cliutil.OtherHome: "true"},
	}
	configure := addRunFlags(cmd, stateDir)
	var runFlags []*pflag.Flag
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { runFlags = append(runFlags, flag) })
	userName := cmd.Flags().String("user", "", "the `account` that a system service runs as (default: who typed sudo)")
	keep := cmd.Flags().StringSlice("keep-env", nil,
		"`names` of further variables whose present values the service gets")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		spec := service.Spec{}
		if spec.User, err = serviceAccount(*userName); err != nil {
			return err
		}
		if spec.User != nil { // ~ and ${userHome} are the account's, not the administrator's
			if err := home.Set(spec.User.HomeDir); err != nil {
				return err
			}
		}
		if spec.StateDir, err = filepath.Abs(home.Expand(stateDirOf(cmd, spec.User))); err != nil {
			return err
		}
		*stateDir = spec.StateDir
		config, err := configure(args)
		if err != nil {
			return err
		}
		if config.Servers, err = allServers(config); err != nil {
			return err
		}
		if err := checkServiceConfig(config, spec.User, len(args) > 0); err != nil {
			return err
		}
		if spec.Command, err = serviceCommandLine(spec.StateDir, runFlags, args); err != nil {
			return err
		}
		if spec.Settings, err = captureSettings(config, *keep); err != nil {
			return err
		}
		spec.Password = func() (string, error) { return askPassword(spec.User.Username) }
		return install(cmd, spec)
	}
	return cmd
}

func install(cmd *cobra.Command, spec service.Spec) error {
	manager, err := service.NewManager()
	if err != nil {
		return err
	}
	installed, err := manager.Install(cmd.Context(), spec)
	if err != nil {
		return err
	}
	return cliutil.Print(cmd, installed, func(w io.Writer) {
		who := "you"
		if spec.User != nil {
			who = spec.User.Username
		}
		fmt.Fprintf(w,
			"Installed %s, and started it as %s.\n\"agentlink status\" tells whether it is online. Its log: %s\n",
			installed.Definition, who, installed.Logs)
		if installed.Note != "" {
			fmt.Fprintln(w, installed.Note)
		}
	})
}

// allServers lists the files' servers, and then the command's.
func allServers(config agentlink.Config) ([]mcpconfig.Server, error) {
	var lists [][]mcpconfig.Server
	for _, path := range config.ConfigFiles {
		servers, err := mcpconfig.Load(path)
		if err != nil {
			return nil, err
		}
		lists = append(lists, servers)
	}
	return append(mcpconfig.Merge(lists...), config.Servers...), nil
}

// checkServiceConfig finds now what would otherwise show only in the service's log.
func checkServiceConfig(config agentlink.Config, account *user.User, hasCommand bool) error {
	if err := config.Check(); errors.Is(err, agentlink.ErrNotPaired) && account != nil {
		return fmt.Errorf("%w, as %s", err, account.Username)
	} else if err != nil {
		return err
	}
	if account != nil && private.OwnedByOther(config.StateDir, account) {
		return fmt.Errorf("%s does not belong to %s; pair as that user, or hand it over with chown -R", config.StateDir,
			account.Username)
	}
	for i, server := range config.Servers {
		err := upstream.Check(server)
		if err != nil && os.Getenv("SUDO_USER") != "" {
			err = fmt.Errorf(
				`%w; sudo drops your variables, which this keeps: sudo -E env "PATH=$PATH" agentlink service install`,
				err)
		}
		if err != nil && hasCommand && i == len(config.Servers)-1 {
			return err
		} else if err != nil {
			config.Log.Warn().Str("server", server.Name).Err(err).Msg("this MCP server will not start")
		}
	}
	return nil
}

// linkVariables decide how the broker is reached, so a service needs them as much as the shell did.
var linkVariables = []string{
	"HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR",
}

// accountVariables say who a process is, which a service learns from its manager, and must not from sudo.
var accountVariables = []string{"HOME", "USER", "LOGNAME", "USERNAME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"}

// serviceCommandLine repeats the flags that were set, by the command line or by variables.
func serviceCommandLine(stateDir string, runFlags []*pflag.Flag, args []string) ([]string, error) {
	program, err := executablePath()
	if err != nil {
		return nil, err
	}
	line := []string{program, "service", "run", "--state-dir=" + stateDir}
	for _, flag := range runFlags {
		if !flag.Changed {
			continue
		}
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, value := range values {
			if flag.Name == "share" || flag.Name == "share-write" || flag.Name == "mcp-config" && value != "" {
				if value, err = filepath.Abs(home.Expand(value)); err != nil {
					return nil, err
				}
			}
			line = append(line, "--"+flag.Name+"="+value)
		}
	}
	if len(args) > 0 {
		line = append(append(line, "--"), args...)
	}
	if text := strings.Join(line, " "); !utf8.ValidString(text) || cliutil.Printable(text) != text {
		return nil, errors.New("a service's paths and arguments must be UTF-8 text without control characters")
	}
	return line, nil
}

// executablePath prefers the name that was typed to the file behind it, since a link outlasts an upgrade.
func executablePath() (string, error) {
	path, err := os.Executable()
	if err != nil {
		return "", err
	}
	if strings.Contains(filepath.ToSlash(path), "/go-build") {
		return "", errors.New(`the program that "go run" builds does not last; install agentlink first`)
	}
	typed, _ := exec.LookPath(os.Args[0]) // a failure shows below
	typedInfo, typedErr := os.Stat(typed) //nolint:gosec // our own name
	if info, err := os.Stat(path); err == nil && typedErr == nil && os.SameFile(info, typedInfo) {
		return filepath.Abs(typed)
	}
	return path, nil
}

func captureSettings(config agentlink.Config, asked []string) (settings service.Settings, err error) {
	for _, name := range asked {
		if _, set := os.LookupEnv(name); !set {
			name, _, _ = strings.Cut(name, "=") // what follows may be a key
			return settings, fmt.Errorf("--keep-env takes names of variables that are set; export %s first", name)
		}
	}
	names := slices.Concat(linkVariables, asked)
	for _, server := range config.Servers {
		names = append(names, server.Uses...)
	}
	folders := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(dir string) bool {
		return !filepath.IsAbs(dir)
	})
	settings.Env = map[string]string{}
	for _, name := range names {
		capitals := strings.ToUpper(name)
		if value, set := os.LookupEnv(name); set && capitals != "PATH" && !slices.Contains(accountVariables, capitals) {
			settings.Env[name] = value
		}
	}
	settings.Env["PATH"] = strings.Join(folders, string(filepath.ListSeparator))
	settings.Dir, err = os.Getwd()
	return settings, err
}

const windowsSystemSID = "S-1-5-18"

// serviceAccount returns who a system service runs as, and nil for a user's own.
// Root, or an administrator, has to be named.
func serviceAccount(name string) (*user.User, error) {
	sudoer := os.Getenv("SUDO_USER")
	switch {
	case !service.ForSystem() && name != "":
		return nil, errors.New("--user is for a system service, which needs sudo")
	case !service.ForSystem():
		return nil, nil
	case name != "":
	case runtime.GOOS == "windows":
		return nil, errors.New("--user is needed: the account whose rights the tools get. " +
			"An administrator's service runs elevated, so prefer a standard account")
	case sudoer == "" || sudoer == "root":
		return nil, errors.New(
			"every tool would have root's rights; name an ordinary account with --user, or say --user root")
	default:
		name = sudoer
	}
	// Windows puts a domain before the name, and cannot look up every account that can log on.
	self, err := user.Current()
	if err == nil && runtime.GOOS == "windows" &&
		strings.HasSuffix(strings.ToLower(`\`+self.Username), strings.ToLower(`\`+name)) {
		return self, nil
	}
	account, err := user.Lookup(name)
	if err != nil {
		return nil, fmt.Errorf("cannot find the account %q: %w", name, err)
	}
	return account, nil
}

// stateDirOf is the account's own, unless one was named.
func stateDirOf(cmd *cobra.Command, account *user.User) string {
	flag := cmd.Flags().Lookup("state-dir")
	if flag.Changed || account == nil || account.Uid == "0" || account.Uid == windowsSystemSID {
		return flag.Value.String()
	}
	return cliutil.DirInHome(account.HomeDir, "agentlink")
}

func askPassword(account string) (string, error) {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		line, _ := bufio.NewReader(io.LimitReader(os.Stdin, 1<<10)).ReadString('\n') // it need not end in a line break
		line = strings.Trim(line, "\ufeff\r\n")
		if line == "" {
			return "", fmt.Errorf("standard input holds no password for %s", account)
		}
		return line, nil
	}
	fmt.Fprintf(os.Stderr, "Windows needs the password of %s to start the service: ", account)
	defer fmt.Fprintln(os.Stderr)
	password, err := term.ReadPassword(int(os.Stdin.Fd()))
	return string(password), err
}
