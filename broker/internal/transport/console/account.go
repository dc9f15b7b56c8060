package console

import (
	"bytes"
	"html/template"
	"image/png"
	"net/url"
	"path"
	"strings"

	"github.com/pquerna/otp"

	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/page"
)

// newPassword is typed twice, since it is not shown.
func (r *request) newPassword() (string, error) {
	if password := r.PostFormValue("new_password"); password == r.PostFormValue("repeated") {
		return password, nil
	}
	return "", page.At("repeated", fault.New(fault.InvalidArgument, "The two new passwords differ."))
}

func showSetUp(r *request) error {
	user, err := r.console.Owner.LinkUser(r.FormValue("token"))
	if err != nil {
		return err
	}
	return r.show("setup.html", user)
}

func setUp(r *request) error {
	token, user := r.FormValue("token"), r.PostFormValue("user")
	if _, err := r.console.Owner.LinkUser(token); err != nil {
		return err
	}
	password, err := r.newPassword()
	if err == nil {
		err = r.console.Owner.SetUp(r.Context(), token, user, password)
	}
	if err != nil {
		return r.withProblem(err).show("setup.html", user)
	}
	if err := r.console.Owner.Begin(r.w, r.Request); err != nil {
		return err
	}
	return r.redirect(homePath)
}

func acceptInvitation(r *request) error {
	if _, err := r.console.Owner.Authenticate(r.Request); err != nil {
		if err := r.console.Owner.AcceptInvitation(r.w, r.Request, r.Query("token")); err != nil {
			return err
		}
	}
	return r.redirect(homePath)
}

// next is where to go after a sign-in: one of our own pages, whatever a link says.
func (r *request) next() string {
	target, err := url.Parse(r.URL.Query().Get("next"))
	if err != nil {
		return homePath
	}
	to := path.Clean(target.Path)
	if to == oauth.AuthorizePath || r.console.menu(to).Tab != nil && to != signInPath {
		return (&url.URL{Path: to, RawQuery: target.RawQuery}).String()
	}
	return homePath
}

func showSignIn(r *request) error {
	if _, err := r.console.Owner.Authenticate(r.Request); err == nil {
		return r.redirect(r.next())
	}
	return askToSignIn(r)
}

func askToSignIn(r *request) error {
	account := r.console.Owner.Summary()
	return r.show("signin.html", map[string]bool{
		"HasOwner": account.User != "", "SecondFactor": account.SecondFactor,
		"ForClient": strings.HasPrefix(r.next(), oauth.AuthorizePath),
	})
}

func signIn(r *request) error {
	form := r.PostForm
	err := r.console.Owner.SignIn(r.w, r.Request, form.Get("user"), form.Get("password"), form.Get("code"))
	if err != nil {
		return askToSignIn(r.withProblem(err))
	}
	return r.redirect(r.next())
}

func signOut(r *request) error {
	if err := r.console.Owner.SignOut(r.w, r.SignIn); err != nil {
		return err
	}
	return r.redirect(signInPath)
}

func showAccount(r *request) error { return r.show("account.html", r.admin.Owner()) }

// browserOf shortens a User-Agent to such as "Firefox on Linux", if it knows both. A browser also names those that it
// descends from, so the order counts.
func browserOf(userAgent string) string {
	first := func(marksAndNames ...string) string {
		for i := 0; i < len(marksAndNames); i += 2 {
			if strings.Contains(userAgent, marksAndNames[i]) {
				return marksAndNames[i+1]
			}
		}
		return ""
	}
	browser := first("Edg", "Edge", "OPR/", "Opera", "Firefox/", "Firefox", "FxiOS/", "Firefox", "Chrome/", "Chrome",
		"CriOS/", "Chrome", "Safari/", "Safari")
	system := first("Android", "Android", "iPhone", "iPhone", "iPad", "iPad", "CrOS", "ChromeOS", "Windows", "Windows",
		"Macintosh", "macOS", "Linux", "Linux")
	if browser == "" || system == "" {
		return userAgent
	}
	return browser + " on " + system
}

func changePassword(r *request) error {
	password, err := r.newPassword()
	if err == nil {
		err = r.console.Owner.ChangePassword(r.w, r.Request, r.SignIn, r.PostFormValue("password"), password)
	}
	return r.reload(err, "Your password is changed, and every other browser is signed out.")
}

func endSignIn(r *request) error {
	return r.reload(r.admin.EndSignIn(r.PostFormValue("id")), "That browser is signed out.")
}

func showSecondFactor(r *request) error {
	key, err := r.console.Owner.NewSecondFactor(r.SignIn)
	if r.PostForm.Has("key") { // the app already has that one
		key, err = otp.NewKeyFromURL(r.PostFormValue("key"))
	}
	if err != nil || !strings.HasPrefix(key.URL(), "otpauth://") {
		return errBadForm
	}
	const pixels = 400
	var picture bytes.Buffer
	code, err := key.Image(pixels, pixels)
	if err == nil {
		err = png.Encode(&picture, code)
	}
	if err != nil {
		return err
	}
	return r.show("secondfactor.html", map[string]any{
		"Key": key, "Picture": dataURL("image/png", picture.Bytes()),
		"Link": template.URL(key.URL()), //nolint:gosec // its scheme is checked
	})
}

func enableSecondFactor(r *request) error {
	key, err := otp.NewKeyFromURL(r.PostFormValue("key"))
	if err != nil {
		return errBadForm
	}
	err = r.console.Owner.EnableSecondFactor(r.Context(), r.SignIn, r.PostFormValue("password"), key.Secret(),
		r.PostFormValue("code"))
	return r.finish(err, accountPath, "The second factor is on.")
}

func disableSecondFactor(r *request) error {
	err := r.console.Owner.DisableSecondFactor(r.Context(), r.SignIn, r.PostFormValue("password"))
	return r.reload(err, "The second factor is off.")
}
