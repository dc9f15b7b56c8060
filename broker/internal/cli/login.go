package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"time"

	"github.com/cli/browser"
	"github.com/spf13/cobra"
	"golang.org/x/oauth2"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/cmdline"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/private"
	"github.com/nexusd/nexusd/internal/trust"
)

// loginTimeout bounds each request of a login or logout.
const loginTimeout = 20 * time.Second

type loginOptions struct {
	caPin     string
	noBrowser bool
}

func loginCommand() *cobra.Command {
	var opts loginOptions
	const short = "Sign in to a broker through the browser, to manage it from this machine"
	fetch := func(c *Context) (admin.Identity, error) { return logIn(c, opts) }
	cmd := Command("login URL", short, fetch, func(c *Context, me admin.Identity) {
		c.Printf("Logged in to %s as %s, until %s.\n", me.URL, nameAndRole(me), LocalTime(me.ExpiresAt))
	})
	cmd.Long = short + ".\nThe browser may be on another machine. A new login ends the one before it."
	cmd.Example = "  nexusd login https://nexus.example.com"
	cmd.Flags().StringVar(&opts.caPin, "ca-pin", "", "fingerprint of a self-signed broker's CA")
	cmd.Flags().BoolVar(&opts.noBrowser, "no-browser", false, "only print the link")
	return ignoresLogin(cmd)
}

func logIn(c *Context, opts loginOptions) (me admin.Identity, _ error) {
	address, err := parseBrokerURL(c.Args[0])
	if err != nil {
		return me, err
	}
	// The code works once, so make sure first that its answer can be kept.
	if err := private.MkdirAll(cliutil.LoginDir()); err != nil {
		return me, fmt.Errorf("cannot make a folder for the login in this user's home: %w", err)
	}
	old, oldErr := readLogin() // a damaged one is replaced
	login := savedLogin{URL: address.String()}
	if old != nil && old.URL == login.URL {
		login.CA = old.CA
	}
	if login.Token, login.CA, err = askForLogin(c, address, login.CA, opts); err != nil {
		return me, err
	}
	client, err := login.client()
	if err != nil {
		return me, err
	}
	if err := private.WriteJSON(loginPath(), login); err != nil {
		return me, errors.Join(fmt.Errorf("cannot save the login: %w", err), login.end(c))
	}
	if oldErr != nil {
		c.Cmd.PrintErrln("The earlier login could not be read, so it was not ended. End it in its broker's console.")
	} else if old != nil {
		if err := old.end(c); err != nil {
			c.Cmd.PrintErrf("The earlier login to %s was not ended (%v). End it in that console.\n", old.URL, err)
		} else if old.URL != login.URL {
			c.Cmd.PrintErrf("Logged out of %s.\n", old.URL)
		}
	}
	if t := newTarget(c.Cmd.Flag(dataDirFlag).DefValue, "", ""); t.isLocal() {
		c.Cmd.PrintErrf("Commands still go to this machine's own broker, in %s. %s\n", t.dataDir, t.howToUse(&login))
	}
	c.Client = client
	return whoAmI(c)
}

// askForLogin runs the device flow of RFC 8628. It trusts ca unless there is a pin, and returns the CA that it trusted.
func askForLogin(c *Context, address *url.URL, ca string, opts loginOptions) (token, trustedCA string, err error) {
	trusted, ok := trust.TLS(ca)
	var found sync.Mutex
	if opts.caPin != "" {
		trusted, err = trust.PinnedTLS(opts.caPin, address.Hostname(), func(pinned string) {
			found.Lock()
			defer found.Unlock()
			ca = pinned
		})
	} else if !ok {
		err = errors.New("the certificate of your earlier login is damaged; give --ca-pin again")
	}
	if err != nil {
		return "", "", err
	}
	ctx, cancel := context.WithCancel(context.WithValue(c, oauth2.HTTPClient,
		&http.Client{Transport: api.NewRemote(address, trusted), Timeout: loginTimeout}))
	var opening sync.WaitGroup
	defer opening.Wait()
	defer cancel()
	flow := oauth2.Config{ClientID: oauth.LoginClient, Endpoint: oauth2.Endpoint{
		DeviceAuthURL: address.String() + oauth.LoginStartPath, TokenURL: address.String() + oauth.LoginTokenPath,
		AuthStyle: oauth2.AuthStyleInParams,
	}}
	machine, _ := os.Hostname()                                                             // the page does without
	request, err := cliutil.Interruptible(ctx, func() (*oauth2.DeviceAuthResponse, error) { // it ignores ctx
		return flow.DeviceAuth(ctx, oauth2.SetAuthURLParam(oauth.LoginMachine, machine))
	})
	if err != nil {
		return "", "", explainLogin(c, address, err)
	}
	link, err := url.Parse(request.VerificationURI)
	if err == nil { // a browser would also open a file, or another program
		_, err = parseBrokerURL(link.Scheme + "://" + link.Host)
	}
	if err != nil {
		return "", "", fmt.Errorf("%s answered with no link to a console; is it a Nexusd broker?", address)
	}
	prompt := c.Cmd.OutOrStdout()
	if cliutil.WantsJSON(c.Cmd) {
		prompt = c.Cmd.ErrOrStderr()
	}
	fmt.Fprintf(prompt, "Open this link in a browser, on any machine:\n\n  %s\n\n", cliutil.OneLine(link.String()))
	fmt.Fprintf(prompt, "Sign in there, and enter the code %s\n", cliutil.OneLine(request.UserCode))
	if !opts.noBrowser {
		opening.Go(func() { openBrowser(ctx, link.String()) })
	}
	granted, err := awaitLogin(ctx, flow, request)
	if err != nil {
		return "", "", explainLogin(c, address, err)
	}
	found.Lock()
	defer found.Unlock()
	return granted.AccessToken, ca, nil
}

// awaitLogin goes on while the broker is away, since the request outlives a restart.
func awaitLogin(ctx context.Context, flow oauth2.Config, request *oauth2.DeviceAuthResponse) (*oauth2.Token, error) {
	for {
		granted, err := flow.DeviceAccessToken(ctx, request)
		_, away := errors.AsType[*url.Error](err)
		if refused, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
			status := refused.Response.StatusCode
			away = status == http.StatusTooManyRequests || status >= http.StatusInternalServerError
		}
		if !away || ctx.Err() != nil {
			return granted, err
		}
	}
}

func explainLogin(ctx context.Context, address *url.URL, err error) error {
	if ctx.Err() != nil {
		return errors.New("interrupted; you are not logged in")
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.New("nobody entered the code in time; run the command again")
	}
	refused, ok := errors.AsType[*oauth2.RetrieveError](err)
	if ok && refused.ErrorDescription != "" {
		return errors.New(cliutil.OneLine(refused.ErrorDescription))
	}
	var body fault.Body
	if ok && json.Unmarshal(refused.Body, &body) == nil && body.Error != nil && body.Error.Code != fault.NotFound {
		return errors.New(cliutil.OneLine(body.Error.Message))
	}
	return fmt.Errorf("%s offers no login; check the address, and that the broker is as new as this nexusd", address)
}

// openBrowser tries BROWSER, or else the desktop's browser. If it fails, the link has been printed.
func openBrowser(ctx context.Context, link string) {
	open := func() error { return browser.OpenURL(link) }
	hasDesktop := cmp.Or(variable("DISPLAY"), variable("WAYLAND_DISPLAY"), variable("WSL_DISTRO_NAME")) != "" ||
		runtime.GOOS != "linux"
	if chosen := variable("BROWSER"); chosen != "" {
		words, _ := cmdline.Split(chosen)
		if _, err := exec.LookPath(chosen); err == nil || len(words) == 0 { // a path may have spaces
			words = []string{chosen}
		}
		//nolint:gosec,noctx // the user's own choice, which outlives this command
		open = exec.Command(words[0], append(words[1:], link)...).Run
	} else if !hasDesktop || variable("SSH_CONNECTION") != "" {
		return
	}
	browser.Stdout, browser.Stderr = nil, nil
	// Some return only when the browser is closed.
	_, _ = cliutil.Interruptible(ctx, func() (struct{}, error) { return struct{}{}, open() })
}

// end ends the login on its broker, unless it has ended there already.
func (l *savedLogin) end(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	client, err := l.client()
	if err == nil {
		_, err = api.LogOut.Call(ctx, client)
	}
	if fault.Is(err, fault.Unauthorized) {
		return nil
	}
	return err
}

type logoutReport struct {
	// URL is empty if there was no login, or it could not be read.
	URL string `json:"url"`
	// Ended is false if the broker may still accept the login.
	Ended bool `json:"ended"`
	// Removed is true if this machine had a login.
	Removed bool `json:"removed"`
}

func logoutCommand() *cobra.Command {
	var force bool
	fetch := func(c *Context) (logoutReport, error) { return logOut(c, force) }
	cmd := Command("logout", "End the login, here and on its broker", fetch, func(c *Context, report logoutReport) {
		switch {
		case !report.Removed:
			c.Println("You are not logged in.")
		case report.Ended:
			c.Printf("Logged out of %s.\n", report.URL)
		default:
			c.Printf("Removed the login from this machine. %s was not told, so end it in that console.\n",
				cmp.Or(report.URL, "Its broker"))
		}
	})
	cmd.Flags().BoolVar(&force, "force", false, "remove the login from this machine even if the broker cannot be told")
	return ignoresLogin(cmd)
}

func logOut(c *Context, force bool) (report logoutReport, _ error) {
	login, err := readLogin()
	switch {
	case login != nil:
		named := cmp.Or(c.Cmd.Flag(brokerFlag).Value.String(), variable(brokerVariable))
		if err := checkBroker(login, named); err != nil {
			return report, err
		}
		if err = login.end(c); err != nil && !force {
			return report, fmt.Errorf("you are still logged in: %w; --force only removes the login here", err)
		}
		report.URL, report.Ended = login.URL, err == nil
	case err == nil || !force: // there is none, or it cannot be read
		return report, err
	}
	report.Removed = true
	return report, os.Remove(loginPath())
}

func whoAmICommand() *cobra.Command {
	const short = "Show which broker the commands reach, and as whom"
	return Command("whoami", short, whoAmI, func(c *Context, me admin.Identity) {
		rows := [][]string{{"Broker", me.URL}, {"User", nameAndRole(me)}}
		if c.Client.Remote == nil {
			rows = append(rows, []string{"Through", "the socket in " + c.Client.DataDir},
				[]string{"Elsewhere", me.LoginCommand})
		} else {
			rows = append(rows, []string{"Through", "the login " + me.ID + ", until " + LocalTime(me.ExpiresAt)})
		}
		c.Table(rows)
	})
}

// whoAmI names a remote broker by the address that is in use, whatever it calls itself.
func whoAmI(c *Context) (admin.Identity, error) {
	me, err := api.WhoAmI.Call(c, c.Client)
	if c.Client.Remote != nil {
		me.URL = c.Client.Remote.URL.String()
	}
	return me, err
}

func nameAndRole(me admin.Identity) string {
	return cliutil.OneLine(fmt.Sprintf("%s (%s)", me.User, me.Role))
}
