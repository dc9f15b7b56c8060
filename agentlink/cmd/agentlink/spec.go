package main

import (
	"bufio"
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
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/home"
)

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
			if flag.Name == "share" || flag.Name == "mcp-config" && value != "" {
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
