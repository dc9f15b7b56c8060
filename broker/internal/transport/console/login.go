package console

import (
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

// showLogin asks whether a command line may act as the user. It does not show the code, so that a link which someone
// else has sent cannot be confirmed with a click.
func showLogin(r *request) error {
	login, err := r.console.Users.PendingLogin(r.Query(user.LoginParam))
	if err != nil {
		return err
	}
	return r.show("login.html", map[string]any{
		"Login": login, "User": r.SignIn.User(), "Elsewhere": login.Address != web.Source(r.Request).String(),
	})
}

// LoginCommand signs a command line in.
func (r *request) LoginCommand() (string, error) {
	me, err := r.admin.Identity()
	return me.LoginCommand, err
}

func allowLogin(r *request) error {
	err := r.console.Users.AllowLogin(r.SignIn, r.Query(user.LoginParam), r.PostFormValue("code"))
	return r.finish(err, accountPath, "The command line is allowed in. Go back to your terminal.")
}

func denyLogin(r *request) error {
	err := r.console.Users.DenyLogin(r.SignIn, r.Query(user.LoginParam))
	return r.finish(err, accountPath, "The login is denied.")
}
