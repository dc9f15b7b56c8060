package testbed

import (
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// NewLaptop returns a machine that names no data directory, as one without a broker does not.
func NewLaptop(t *testing.T, env ...string) *Machine {
	m := NewMachine(t, env...)
	m.Env = slices.DeleteFunc(m.Env, func(v string) bool { return strings.HasPrefix(v, "NEXUS_DATA_DIR=") })
	return m
}

// Login is a "nexusd login" that waits for its user.
type Login struct {
	*Process
	// Link is what it has printed, and Page that link's path and query.
	Link, Page, Code string
}

// StartLogin starts a command line that runs "nexusd login".
func (m *Machine) StartLogin(script string) Login {
	m.T.Helper()
	login := Login{Process: m.Start(script)}
	login.Code = login.Find(m.T, `enter the code (\S+)\n`)
	login.Link = login.Find(m.T, `\n  (http\S+)\n`)
	login.Page = must.Get(url.Parse(login.Link)).RequestURI()
	return login
}

// LogIn runs "nexusd login" as the broker's whoami gives it, confirms that in a browser, and returns its output.
func (m *Machine) LogIn(web *WebClient) string {
	m.T.Helper()
	me := must.Decode[map[string]string](web.Get("/v1/me/credential").Body)
	return m.StartLogin(me["login_command"]).Confirm(web)
}

// Confirm enters the code in a browser, waits for the command to succeed, and returns its output.
func (l Login) Confirm(web *WebClient) string {
	web.T.Helper()
	web.Submit(l.Page, "do", "allow", "code", l.Code).Contains(web.T, http.StatusSeeOther)
	check.Equal(web.T, "the status of nexusd login", l.ExitStatus(), 0)
	return l.Output.String()
}

// LoginFile is where "nexusd login" keeps its credential.
func (m *Machine) LoginFile() string {
	return filepath.Join(m.Home(), ".config", "nexusd-login", "login.json")
}

// LoginToken is the credential in LoginFile.
func (m *Machine) LoginToken() string {
	return must.Decode[struct{ Token string }](string(must.Get(os.ReadFile(m.LoginFile())))).Token
}
