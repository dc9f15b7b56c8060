package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"runtime"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/nexusd/nexusd/agentlink/internal/service"
	"github.com/nexusd/nexusd/internal/cliutil"
)

const windowsSystemSID = "S-1-5-18"

// serviceAccount returns who a system service runs as, and nil for a user's own.
// Root, or an administrator, has to be named.
func serviceAccount(name string) (*user.User, error) {
	switch sudoer := os.Getenv("SUDO_USER"); {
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
	if self, err := user.Current(); err == nil && runtime.GOOS == "windows" && strings.HasSuffix(strings.ToLower(`\`+self.Username), strings.ToLower(`\`+name)) {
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
