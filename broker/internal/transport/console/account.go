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
	link, err := r.console.Users.LinkInfo(r.FormValue("token"))
	if err != nil {
		return err
	}
	return r.show("setup.html", link)
}

func setUp(r *request) error {
	token := r.FormValue("token")
	link, err := r.console.Users.LinkInfo(token)
	if err != nil {
		return err
	}
	if link.ChoosesName {
		link.Name = r.PostFormValue("user")
	}
	password, err := r.newPassword()
	if err == nil {
		err = r.console.Users.SetUp(r.w, r.Request, token, link.Name, password)
	}
	if err != nil {
		return r.withProblem(err).show("setup.html", link)
	}
	return r.redirect(homePath)
}

func acceptInvitation(r *request) error {
	if _, err := r.console.Users.Authenticate(r.Request); err != nil {
		if err := r.console.Users.Enter(r.w, r.Request, r.Query("token")); err != nil {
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
	if to == oauth.AuthorizePath || r.menu(to).Tab != nil && to != signInPath {
		return (&url.URL{Path: to, RawQuery: target.RawQuery}).String()
	}
	return homePath
}

func showSignIn(r *request) error {
	if _, err := r.console.Users.Authenticate(r.Request); err == nil {
		return r.redirect(r.next())
	}
	return askToSignIn(r)
}

func askToSignIn(r *request) error {
	return r.show("signin.html", map[string]bool{
		"HasOwner": r.console.Users.IsSetUp(), "SecondFactor": r.console.Users.AsksForCode(),
		"Several": r.console.Users.Len() > 1, "ForClient": strings.HasPrefix(r.next(), oauth.AuthorizePath),
	})
}

func signIn(r *request) error {
	form := r.PostForm
	err := r.console.Users.SignIn(r.w, r.Request, form.Get("user"), form.Get("password"), form.Get("code"))
	if err != nil {
		return askToSignIn(r.withProblem(err))
	}
	return r.redirect(r.next())
}

func signOut(r *request) error {
	if err := r.console.Users.SignOut(r.w, r.SignIn); err != nil {
		return err
	}
	if r.Query("next") != "" { // someone else wants to go on from here
		return r.redirect(signInPath + "?" + url.Values{"next": {r.next()}}.Encode())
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
		err = r.console.Users.ChangePassword(r.w, r.Request, r.SignIn, r.PostFormValue("password"), password)
	}
	return r.reload(err, "Your password is changed, and every other sign-in is ended.")
}

func endSignIn(r *request) error {
	return r.reload(r.admin.EndSignIn(r.PostFormValue("id")), "That sign-in is ended.")
}

func showSecondFactor(r *request) error {
	key, err := r.console.Users.NewSecondFactor(r.SignIn)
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
	err = r.console.Users.EnableSecondFactor(r.Context(), r.SignIn, r.PostFormValue("password"), key.Secret(),
		r.PostFormValue("code"))
	return r.finish(err, accountPath, "The second factor is on.")
}

func disableSecondFactor(r *request) error {
	err := r.console.Users.DisableSecondFactor(r.Context(), r.SignIn, r.PostFormValue("password"))
	return r.reload(err, "The second factor is off.")
}
