package console

import (
	"net/url"
	"path"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
)

// newPassword is typed twice, since it is not shown.
func (v *request) newPassword() (string, error) {
	if password := v.PostFormValue("new_password"); password == v.PostFormValue("repeated") {
		return password, nil
	}
	return "", fault.New(fault.InvalidArgument, "The two new passwords differ.")
}

func (c *Console) showSetUp(v *request) error {
	user, err := c.Owner.LinkUser(v.FormValue("token"))
	if err != nil {
		return err
	}
	return v.show("setup.html", user)
}

func (c *Console) setUp(v *request) error {
	token, user := v.FormValue("token"), v.PostFormValue("user")
	if _, err := c.Owner.LinkUser(token); err != nil {
		return err
	}
	password, err := v.newPassword()
	if err == nil {
		err = c.Owner.SetUp(v.Context(), token, user, password)
	}
	if err != nil {
		return v.refused(err).show("setup.html", user)
	}
	if err := c.Owner.Begin(v.w, v.Request); err != nil {
		return err
	}
	return v.redirect(homePath)
}

func (c *Console) acceptInvitation(v *request) error {
	if _, err := c.Owner.Authenticate(v.Request); err != nil {
		if err := c.Owner.AcceptInvitation(v.w, v.Request, v.Query("token")); err != nil {
			return err
		}
	}
	return v.redirect(homePath)
}

// next is where to go after a sign-in: one of our own pages, whatever a link says.
func (v *request) next() string {
	asked, err := url.Parse(v.URL.Query().Get("next"))
	if err != nil {
		return homePath
	}
	if page := path.Clean(asked.Path); page == oauth.AuthorizePath || v.console.menu(page).Tab != nil && page != signInPath {
		return (&url.URL{Path: page, RawQuery: asked.RawQuery}).String()
	}
	return homePath
}

func (c *Console) showSignIn(v *request) error {
	if _, err := c.Owner.Authenticate(v.Request); err == nil {
		return v.redirect(v.next())
	}
	return c.askToSignIn(v)
}

func (c *Console) askToSignIn(v *request) error {
	account := c.Owner.Summary()
	return v.show("signin.html", map[string]bool{
		"HasOwner": account.User != "", "SecondFactor": account.SecondFactor,
		"ForClient": strings.HasPrefix(v.next(), oauth.AuthorizePath),
	})
}

func (c *Console) signIn(v *request) error {
	if err := c.Owner.SignIn(v.w, v.Request, v.PostFormValue("user"), v.PostFormValue("password"), v.PostFormValue("code")); err != nil {
		return c.askToSignIn(v.refused(err))
	}
	return v.redirect(v.next())
}

func (c *Console) signOut(v *request) error {
	if err := c.Owner.SignOut(v.w, v.SignIn); err != nil {
		return err
	}
	return v.redirect(signInPath)
}
